"""The table of `oscmfh score`."""

from oscmfh.io.code_files import DIRECTIONS, ExternalCodes
from oscmfh.report import captions
from oscmfh.report.external_scores import MIN_TIE_EFFECT, ExternalScores
from oscmfh.report.tables.model import Table
from oscmfh.report.tables.terminal import render_terminal_table
from oscmfh.retrieval.metrics import Metric


def render_external_scores(
    location: str, external: ExternalCodes, result: ExternalScores, metrics: list[Metric]
) -> str:
    """Render a terminal table with one row per metric, and one column per direction and per baseline."""
    columns = {}
    for direction, scores in result.scores.items():
        header = "→".join(role.content for role in DIRECTIONS[direction])
        columns[header] = scores
        if tie_aware_scores := result.tie_aware_scores.get(direction):
            columns[f"{header}, order-free"] = tie_aware_scores
    columns |= {f"{name} floor": scores for name, scores in result.baselines.items()}
    rows = [
        [name, *(f"{scores[name]:.4f}" if name in scores else "" for scores in columns.values())]
        for name in (metric.name for metric in metrics)
    ]
    query_count, item_count = (len(external.codes[role]) for role in DIRECTIONS[external.directions[0]])
    relevance = f"{external.labels['query'].shape[1]:,} classes" if external.labels else "a relevance matrix"
    sizes = f"{query_count:,} queries, {item_count:,} database items, {external.bits:,} bits"
    notes = _list_notes(external, result, metrics)
    return render_terminal_table(
        Table(f"{location}: {sizes}, {relevance}", ["metric", *columns], [rows], notes)
    )


def _list_notes(external: ExternalCodes, result: ExternalScores, metrics: list[Metric]) -> list[str]:
    descriptions: dict[str, str] = {}
    for metric in metrics:  # Only the first point of a curve is described.
        descriptions.setdefault(metric.curve or metric.name, f"{metric.name}: {metric.description}.")
    notes = list(descriptions.values())
    if external.relevance is not None:
        notes = [note.replace("Jaccard overlap of label sets", "relevance matrix") for note in notes]
    notes.append(f"Ties: {captions.TIE_RULE_DESCRIPTIONS[result.ties]}.")
    if any(result.tie_aware_scores.values()):
        notes.append(
            f"Order-free: the mean over every order of ties, where it differs by more than {MIN_TIE_EFFECT}. "
            "--ties expected gives it throughout."
        )
    if "query-blind" in result.baselines:
        notes.append(captions.BASELINES_NOTE)
    elif result.baselines:
        notes.append("The random floor is the mean over all orders of the database.")
    return notes
