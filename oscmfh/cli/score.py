"""`oscmfh score`: retrieval metrics of hash codes that another program saved."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from oscmfh.utils.escaping import replace_control_characters

if TYPE_CHECKING:
    from oscmfh.retrieval.evaluation import TieRule

type _Callback = Callable[..., None]


def _make_array_option(role: str, default_name: str) -> Callable[[_Callback], _Callback]:
    subject = role.replace("-", " ") + ("" if role.endswith("labels") else " codes")
    return click.option(
        f"--{role}", metavar="ARRAY", help=f"The {subject}.  [default: {default_name} or similar]"
    )


def _make_choice(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


@click.command("score")
@click.argument("sources", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "--metric",
    "metric_names",
    multiple=True,
    metavar="M",
    help="Repeatable.  [default: map@100, map, ndcg@100]",
)
@click.option(
    "--direction",
    "directions",
    multiple=True,
    type=_make_choice("i2t", "t2i", "i2i", "t2t"),
    help="Repeatable.  [default: those that the file has, cross-modal if there are any]",
)
@click.option(
    "--ties",
    type=_make_choice("order", "expected"),
    help="Equal distances keep database order, or the score is the mean over all their orders.  "
    "[default: order, or expected if the database is sorted by class]",
)
@click.option("--packed/--no-packed", default=None, help="Integers are packed bits, or one bit each.")
@click.option(
    "--leave-out-empty", is_flag=True, help="Exclude queries without a relevant item, which score 0."
)
@click.option(
    "--leave-out-self/--keep-self",
    default=None,
    help="Rank each query without its own row of the database, or with it.",
)
@click.option(
    "--own-rows", metavar="ARRAY", help="As --leave-out-self, with these rows: a vector, or 'first 2000'."
)
@click.option("--relevance", metavar="ARRAY", help="A queries × database matrix, instead of labels.")
@click.option(
    "--relevance-rows",
    type=_make_choice("queries", "database"),
    help="The meaning of the rows of a square relevance matrix.",
)
@click.option(
    "--format",
    "output_format",
    type=_make_choice("table", "csv"),
    default="table",
    show_default=True,
    help="The CSV has direction,metric,value; other output goes to standard error.",
)
@_make_array_option("query-image", "q_img")
@_make_array_option("query-text", "q_txt")
@_make_array_option("query-labels", "q_l")
@_make_array_option("database-image", "r_img")
@_make_array_option("database-text", "r_txt")
@_make_array_option("database-labels", "r_l")
def command(
    sources: tuple[str, ...],
    metric_names: tuple[str, ...],
    directions: tuple[str, ...],
    ties: TieRule | None,
    packed: bool | None,
    leave_out_empty: bool,
    leave_out_self: bool | None,
    relevance_rows: str | None,
    output_format: str,
    **arrays: str | None,
) -> None:
    """Score hash codes that another program saved.

    \b
    Input:
      FILE    a .mat, HDF5 or .npz file, several files, or a directory
      codes   bit strings, or numbers whose bit is set above 0
      labels  class ids or a 0/1 matrix; sharing one makes an item relevant
      ARRAY   a name, a struct field (out.Bx), a cell (B{1}), or FILE:NAME

    \b
    Metrics:
      map               mAP over the whole ranking
      map@K             top K, divided by the relevant items found there
      map@K:min         top K, divided by min(K, all relevant items)
      map@K:trec        top K, divided by all relevant items
      map@K:walk        the first K relevant items, however deep
      precision@K       also recall@K
      hit@K             whether the top K has a relevant item
      mrr               the reciprocal rank of the first relevant item
      map@r2            within Hamming radius 2; also precision@r2, recall@r2
      ndcg@K            with the Jaccard overlap of label sets as gain
      pr@0.5            precision at recall 0.5
      pr                curves: also pr:interpolated, pr:radius, precision:curve

    \b
    Example:
      oscmfh score codes.mat --metric map --metric ndcg@50 --format csv
    """
    from oscmfh.io.code_files import read_codes_for_scoring
    from oscmfh.report.external_scores import score_external_codes
    from oscmfh.retrieval.evaluation import DEFAULT_METRICS
    from oscmfh.retrieval.metrics import parse_metrics

    parse_metrics(metric_names or DEFAULT_METRICS)  # Reject an invalid name before reading a large file.
    keys = {role: name for role, name in arrays.items() if name}
    external = read_codes_for_scoring(sources, keys, directions, packed, relevance_rows)
    metrics = parse_metrics(metric_names or DEFAULT_METRICS, external.bits)
    result = score_external_codes(
        external, metrics, ties, leave_out_self, leave_out_empty, include_baselines=output_format == "table"
    )
    remarks = [external.array_summary, *(f"{note}." for note in result.notes)]
    if output_format == "csv":
        click.echo("direction,metric,value")
        for direction, values in result.scores.items():
            for metric, value in values.items():
                click.echo(f"{direction},{metric},{value!r}")
            for metric, value in result.tie_aware_scores.get(direction, {}).items():
                remarks.append(
                    f"The order of ties moves {direction} {metric}: order-free, it is {value:.4f}."
                )
    else:
        from oscmfh.report.tables.external_scores import render_external_scores

        click.echo(render_external_scores(", ".join(sources), external, result, metrics))
    for remark in [*remarks, *(f"Warning: {warning}." for warning in result.warnings)]:
        click.echo(replace_control_characters(remark), err=output_format == "csv")
