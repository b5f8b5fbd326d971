"""Generate the manual's reference pages from the docstrings, the commands and the methods' metadata."""

import inspect
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import oscmfh
from oscmfh.cli import main
from oscmfh.methods.base import Basis, Method
from oscmfh.methods.builtin import BUILT_IN
from oscmfh.methods.registry import load_method_class
from oscmfh.report.tables.methods import (
    OVERVIEW_HEADERS,
    build_overview_row,
    describe_variants,
    list_parameters,
)

DOCS = Path(__file__).parents[1] / "docs"
# Everything below this line of a page is generated, and the introduction above it is edited directly.
MARKER = "<!-- make docs -->\n"

# Beside the names in `oscmfh.__all__`: the API for user-defined methods.
EXTENSION_API = [
    "oscmfh.methods.base.Method",
    "oscmfh.methods.base.About",
    "oscmfh.methods.parameters.parameter",
    "oscmfh.methods.base.HashFunction",
    "oscmfh.methods.base.Linear",
    "oscmfh.methods.base.LabelCoder",
    "oscmfh.methods.state.Schema",
    "oscmfh.testing.check_method",
]
# Members that mainly the runner and the index use. The page lists only their names.
LOW_LEVEL_MEMBERS = {
    "Dataset": {"parts", "widths", "labels_for_training", "content_hash"},
    "Index": {"photo_record", "widths"},
    "MESH": {"kept_rows", "are_own_features", "defer_refit", "invalidate_fit"},
    "Method": {"learn", "checked_features", "as_declared", "estimate_memory", "check_memory"},
    "Pairs": {"select_rows", "to_memory", "masks", "is_complete", "is_on_disk", "buffers", "nbytes"},
}
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Yields):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)
DOCTEST = re.compile(r"^>>> .*\n(?:.+\n)*\n?", re.MULTILINE)
# An argument that is described only by reference to another function.
INHERITED_ARGUMENT = re.compile(r"\b[Aa]s (for|the `\w+` of) `\w+`\.$")


def iterate_public_objects() -> Iterator[tuple[str, Any]]:
    """Yield each public name with its object, and after a class the public members that it adds."""
    for path in [*(f"oscmfh.{name}" for name in sorted(oscmfh.__all__, key=str.lower)), *EXTENSION_API]:
        value = pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
        yield path, value
        if inspect.isclass(value):
            for name, member in vars(value).items():
                is_new = not any(hasattr(base, name) for base in value.__bases__)
                if is_new and not name.startswith("_") and _is_routine_or_property(member):
                    yield f"{value.__name__}.{name}", getattr(value, name)


def _is_routine_or_property(member: Any) -> bool:
    return inspect.isroutine(member) or isinstance(member, property)


def get_arguments(value: Any) -> list[inspect.Parameter]:
    """Return the arguments of a callable. A hashing method's parameters are in methods.md instead."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Method | Exception)):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]


def render_api_reference() -> Iterator[str]:
    for name, value in iterate_public_objects():
        owner, _, member = name.rpartition(".")
        if member in LOW_LEVEL_MEMBERS.get(owner, ()):
            continue
        signature = str(inspect.Signature(get_arguments(value))) if callable(value) else ""
        if inspect.isclass(value) and signature == "()":
            signature = ""
        yield f"{'##' if name.startswith('oscmfh.') else '###'} `{name}{signature}`"
        docstring = DOCTEST.sub("", f"{inspect.getdoc(value)}\n")
        yield SECTION.sub(_convert_section, docstring).strip()
        if low_level := sorted(LOW_LEVEL_MEMBERS.get(member, ())):
            yield f"Low-level members: {', '.join(f'`{each}`' for each in low_level)}."


def _convert_section(match: re.Match[str]) -> str:
    """Convert a section of a Google-style docstring to a Markdown list."""
    title, body = match.groups()
    entries = [" ".join(entry.split()) for entry in re.split(r"^ {4}(?=\S)", body, flags=re.MULTILINE)[1:]]
    if title in ("Returns", "Yields"):
        return f"{title}: {' '.join(entries)}\n\n"
    names_by_description = defaultdict(list)
    for entry in entries:
        name, _, description = entry.partition(": ")
        reference = INHERITED_ARGUMENT.search(description)
        names_by_description[f"A{reference[0][1:]}" if reference else description].append(f"`{name}`")
    items = [f"- {', '.join(names)}: {description}\n" for description, names in names_by_description.items()]
    return ("" if title == "Args" else f"{title}:\n\n") + "".join(items) + "\n"


def iterate_commands(parent: click.Context | None = None) -> Iterator[click.Context]:
    """Yield the context of every command below `parent` (default: `oscmfh`), depth first."""
    parent = parent or click.Context(main, info_name="oscmfh")
    if isinstance(group := parent.command, click.Group):
        for name in group.list_commands(parent):
            if command := group.get_command(parent, name):
                context = click.Context(command, parent, name)
                yield context
                yield from iterate_commands(context)


def render_cli_reference() -> Iterator[str]:
    for context in iterate_commands():
        command = context.command
        arguments = [token for each in command.params for token in each.get_usage_pieces(context)]
        yield f"{'#' * len(context.command_path.split())} `{' '.join([context.command_path, *arguments])}`"
        # Click marks preformatted paragraphs with \b. They are tables and examples that other pages have.
        paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
        yield "\n".join(paragraph for paragraph in paragraphs if not paragraph.startswith("\b"))
        options = (each for each in command.params if isinstance(each, click.Option))
        records = filter(None, (option.get_help_record(context) for option in options))
        yield "\n".join(f"- `{flags}` {' '.join(text.split())}".rstrip() for flags, text in records)


def render_method_reference() -> Iterator[str]:
    yield "## Overview"
    rows = [
        [f"`{name}`", *build_overview_row(name)[1:-1], _format_basis(load_method_class(name).about.basis)]
        for name in BUILT_IN
    ]
    lines = [f"| {' | '.join(row)} |" for row in [OVERVIEW_HEADERS, *rows]]
    yield "\n".join([lines[0], "|---" * len(OVERVIEW_HEADERS) + "|", *lines[1:]])
    yield "\n".join(f"- {_format_basis(basis)}: {basis.value}" for basis in Basis)

    titles_by_deviation = defaultdict(list)
    for about in (load_method_class(name).about for name in BUILT_IN):
        for deviation in about.departures:
            titles_by_deviation[deviation].append(about.title)
    shared = {deviation: titles for deviation, titles in titles_by_deviation.items() if len(titles) > 1}
    for name in BUILT_IN:
        yield from _render_method(name, set(shared))
    yield "## Shared deviations"
    yield "\n".join(f"- {', '.join(titles)}: {deviation}" for deviation, titles in shared.items())


def _format_basis(basis: Basis) -> str:
    return basis.name.lower().replace("_", "-")


def _render_method(name: str, shared_deviations: set[str]) -> Iterator[str]:
    cls = load_method_class(name)
    yield f"## {cls.about.title}"
    # The module's docstring has the objective and its symbols.
    yield (inspect.getdoc(inspect.getmodule(cls)) or "").replace(" Rows are samples.", "")
    # A key such as `theta` already spells its Greek symbol.
    yield "\n".join(
        f"- `{key}={default}` {re.sub(r'^[α-ω]: ', '', meaning)}"
        for key, default, meaning in list_parameters(name)
    )
    yield " ".join([f"Source: {cls.about.citation.rstrip('.')}.", *describe_variants(name)])
    if cls.about.departures:
        has_shared = not shared_deviations.isdisjoint(cls.about.departures)
        yield f"Deviations{' ([more](#shared-deviations))' if has_shared else ''}:"
        yield "\n".join(f"- {each}" for each in cls.about.departures if each not in shared_deviations)


PAGES = {
    "api.md": render_api_reference,
    "cli.md": render_cli_reference,
    "methods.md": render_method_reference,
}


def render_page(file_name: str) -> str:
    """Return the page's introduction, followed by its generated paragraphs."""
    introduction = (DOCS / file_name).read_text(encoding="utf-8").partition(MARKER)[0]
    text = "\n\n".join(filter(None, PAGES[file_name]()))
    text = re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](\1)", text)
    text = re.sub(r"/<(\w+)>", r"/\\<\1>", text)  # Markdown would hide a path's placeholder as an HTML tag.
    return f"{introduction}{MARKER}\n{text}\n"


if __name__ == "__main__":
    for file_name in PAGES:
        (DOCS / file_name).write_text(render_page(file_name), encoding="utf-8")
