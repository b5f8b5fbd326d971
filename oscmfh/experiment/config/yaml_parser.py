"""A YAML parser that leaves every scalar a string, for the config schema to convert.

So `1e-3` becomes a number where the schema expects one, while a label `no` or `010` stays unchanged.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from oscmfh.utils.errors import InputError, add_error_context

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
# After alias expansion.
MAX_VALUE_COUNT = 100_000

_NULLS = ("", "~", "null")
_DEPTH_MESSAGE = f"values or aliases nest more than {MAX_DEPTH} deep; flatten them"
_WHITESPACE_HINTS = {"\t": "use spaces, not tabs", "\xa0": "use plain spaces, not no-break spaces"}


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"a config is a YAML file of at most {MAX_BYTES // 1024} KB; is this a data file?")
    return parse_yaml(content)


def parse_yaml(text: str | bytes) -> Any:
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise InputError(_format_syntax_error(error)) from None
    except yaml.YAMLError:
        raise InputError("the file is not UTF-8 text; save the config as UTF-8") from None
    except RecursionError:
        raise InputError(_DEPTH_MESSAGE) from None
    return None if root is None else _convert_node(root, 0, itertools.count(1))


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings, whose values are YAML."""
    overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        with add_error_context(f"--set {assignment}"):
            if not separator:
                raise InputError("expected KEY=VALUE, such as bits=[16,32]")
            overrides[key] = parse_yaml(value)
    return overrides


def normalize_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_").replace(" ", "_")


def _format_syntax_error(error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    location, text = (f"line {mark.line + 1}: ", mark.buffer or "") if mark else ("", "")
    hints = (hint for character, hint in _WHITESPACE_HINTS.items() if character in text)
    hint = next(hints, "fix the YAML syntax")
    if str(error.problem).endswith("but got '{'"):
        hint = 'put a path that has braces in quotes, as in "out/{bits}.mat"'
    return f"{location}{error.problem}; {hint}"


def _convert_node(node: yaml.Node, depth: int, counter: Iterator[int]) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(_DEPTH_MESSAGE)
    if next(counter) > MAX_VALUE_COUNT:
        raise InputError(f"the aliases expand to more than {MAX_VALUE_COUNT:,} values; use fewer")
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value.lower() in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_convert_node(item, depth + 1, counter) for item in node.value]
    return _convert_mapping(node, depth, counter)


def _convert_mapping(node: yaml.Node, depth: int, counter: Iterator[int]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key_node, value_node in node.value:
        line_number = key_node.start_mark.line + 1
        if not isinstance(key_node, yaml.ScalarNode):
            raise InputError(f"line {line_number}: a key must be a scalar, not a list or a mapping")
        if (key := normalize_key(key_node.value)) in mapping:
            raise InputError(f"line {line_number}: the key {key!r} is repeated; keep one")
        mapping[key] = _convert_node(value_node, depth + 1, counter)
    merged = mapping.pop("<<", [])
    for inherited in merged if isinstance(merged, list) else [merged]:
        if not isinstance(inherited, dict):
            raise InputError(f"line {node.start_mark.line + 1}: `<<` must refer to a mapping")
        mapping = inherited | mapping
    return mapping
