"""Tables of the methods' metadata, for `oscmfh methods` and docs/methods.md."""

import dataclasses

from oscmfh.experiment.specs import format_settings
from oscmfh.methods.builtin import VARIANTS, Variant
from oscmfh.methods.parameters import get_public_name
from oscmfh.methods.registry import find_variant, list_method_names, load_method_class, make_method
from oscmfh.report.tables.markdown import render_markdown_table
from oscmfh.report.tables.model import Table
from oscmfh.report.tables.terminal import render_terminal_table
from oscmfh.report.titles import format_parameter_value

OVERVIEW_HEADERS = ["Name", "Training", "Supervised", "Refreshes codes", "Incomplete rows", "Provenance"]
_FLAG_TEXTS = {True: "yes", False: "no", None: "undeclared"}


def render_method_tables(names: list[str], format: str) -> str:
    """Render one table per method in "terminal" or "markdown" format.

    If `names` is empty, render an overview and the tables of all methods.
    """
    methods = list(dict.fromkeys(find_variant(name).method for name in names or list_method_names()))
    tables = (
        [] if names else [Table("Methods", OVERVIEW_HEADERS, [list(map(build_overview_row, methods))], [])]
    )
    tables += map(_build_parameter_table, methods)
    render_table = render_markdown_table if format == "markdown" else render_terminal_table
    return "\n\n".join(render_table(table) for table in tables)


def build_overview_row(name: str) -> list[str]:
    """Return the method's value for each of `OVERVIEW_HEADERS`."""
    method = make_method(name)
    flags = method.about.supervised, method.refreshes_codes, method.accepts_incomplete_rows
    training = "online" if method.is_online else "batch"
    return [name, training, *(_FLAG_TEXTS[flag] for flag in flags), method.about.basis.value]


def list_parameters(name: str) -> list[list[str]]:
    """Return the name, default and description of each method-specific parameter."""
    return [
        [get_public_name(field.name), format_parameter_value(field.default), field.metadata.get("doc", "")]
        for field in dataclasses.fields(load_method_class(name))
        if field.name not in ("bits", "seed")
    ]


def describe_variants(name: str) -> list[str]:
    return [_describe_variant(variant) for variant in VARIANTS.values() if variant.method == name]


def _build_parameter_table(name: str) -> Table:
    about = load_method_class(name).about
    notes = [
        f"Source: {about.citation.rstrip('.')}.",
        f"Provenance: {about.basis.value}.",
        *describe_variants(name),
        *about.departures,
    ]
    return Table(
        f"{about.title} ({name})", ["Parameter", "Default", "Meaning"], [list_parameters(name)], notes
    )


def _describe_variant(variant: Variant) -> str:
    settings = format_settings({get_public_name(name): value for name, value in variant.parameters.items()})
    is_frozen = make_method(variant.method).refreshes_codes and not make_method(variant.name).refreshes_codes
    return f"Variant {variant.name}: {settings}{'; it does not refresh old codes' if is_frozen else ''}."
