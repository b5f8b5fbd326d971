"""Display names of metrics, datasets, scenarios, methods and parameters: "mAP", "MIRFlickr", "λ"."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from oscmfh.data.scenarios import Scenario
from oscmfh.experiment.result_set import ResultSet
from oscmfh.experiment.specs import MethodSpec, format_settings
from oscmfh.experiment.storage.manifest import DatasetMetadata
from oscmfh.io.datasets.registry import DATASET_REGISTRY, SYNTHETIC_DATASETS
from oscmfh.methods.base import Basis
from oscmfh.retrieval.evaluation import DIRECTIONS

DIRECTION_TITLES = {direction: "→".join(modalities) for direction, modalities in DIRECTIONS.items()}
SHORT_DIRECTION_TITLES = {"i2t": "I→T", "t2i": "T→I"}
# The provenance that a method's title must show, as a word and as a superscript letter.
BASIS_MARKERS = {Basis.RECONSTRUCTION.name: ("reconstruction", "ʳ"), Basis.STAND_IN.name: ("stand-in", "ˢ")}

_METRIC_TITLES = {
    "map": "mAP",
    "ndcg": "NDCG",
    "precision": "Precision",
    "recall": "Recall",
    "hit": "Hit",
    "mrr": "MRR",
}
_GREEK_LETTERS = {
    unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda"): letter
    for letter in "αβγδεζηθκλμνξρστφψω"
}


def format_metric(name: str) -> str:
    """Format "map@100:walk" as "mAP@100 (walk)"."""
    name, _, convention = name.partition(":")
    measure, separator, cutoff = name.partition("@")
    title = f"{_METRIC_TITLES.get(measure, measure)}{separator}{cutoff}"
    return f"{title} ({convention})" if convention else title


def format_dataset(data: DatasetMetadata) -> str:
    if data.name in SYNTHETIC_DATASETS and "generated" not in (data.title or data.name):
        return f"{data.title or data.name} (generated)"
    return data.title or (DATASET_REGISTRY[data.name].title if data.name in DATASET_REGISTRY else data.name)


def format_scenario(scenario: Scenario, excluded_key: str = "") -> str:
    """Format the non-default keys of `scenario`, except `excluded_key`."""
    transforms = {transform.key: transform for transform in scenario.transforms}
    return ", ".join(transforms[key].format_title() for key in scenario.settings if key != excluded_key)


def format_parameter_name(name: str) -> str:
    """Format "lambda" as "λ" and "alpha2" as "α2". Return any other name unchanged."""
    letters = name.rstrip("0123456789")
    return _GREEK_LETTERS.get(letters, letters) + name[len(letters) :]


def format_parameter_value(value: object) -> str:
    return "unset" if value is None else format_settings({"": value}).removeprefix("=")


def substitute_greek_letters(text: str, parameters: Iterable[str]) -> str:
    """Apply `format_parameter_name` to each "name=value" in `text` whose name is in `parameters`."""
    names = set(parameters)
    return re.sub(
        r"\w+(?==)", lambda match: format_parameter_name(match[0]) if match[0] in names else match[0], text
    )


def list_series_titles(results: ResultSet, *, is_short: bool = False, is_family: bool = False) -> list[str]:
    """Return the title of each of `results.series`.

    Series with equal titles are named by their labels instead, because a figure would merge their curves.

    Args:
        is_short: Whether to show the provenance as a superscript letter instead of a word.
        is_family: Whether to omit the values of swept parameters.
    """
    short_titles = [_format_method(spec, is_short=True, is_family=False) for spec in results.series]
    counts = Counter(short_titles)
    return [
        _format_method(spec if counts[title] == 1 else replace(spec, title=spec.label), is_short, is_family)
        for spec, title in zip(results.series, short_titles, strict=True)
    ]


def format_latex_title(spec: MethodSpec, title: str, escape: Callable[[str], str]) -> str | None:
    """Replace the name that starts `title` with the entry's `latex_label`, and `escape` the remainder."""
    if spec.latex_label is None:
        return None
    name, source = spec.latex_label
    name = substitute_greek_letters(name, [*spec.changed, *spec.swept])
    return source + escape(title.removeprefix(name)) if title.startswith(name) else None


def list_time_source_titles(results: ResultSet) -> dict[int, str]:
    """Return a title per source with times: "directory N" if its condition has several, and else ""."""
    return {
        source: f"directory {number}" if len(sources) > 1 else ""
        for sources in results.times.groupby("condition")["source"].unique()
        for number, source in enumerate(sorted(sources), 1)
    }


def list_dataset_titles(results: ResultSet) -> list[str]:
    """Return the dataset title of each condition, with the dataset's name if the title is ambiguous."""
    datasets = [(format_dataset(source.data), source.data.name) for source, *_ in results.conditions]
    counts = Counter(title for title, _ in set(datasets))
    return [title if counts[title] == 1 else f"{title} ({name})" for title, name in datasets]


def list_scenario_titles(results: ResultSet, excluded_key: str = "") -> list[str]:
    """Return the scenario title of each condition, or its full settings if the title is ambiguous."""
    scenarios = [source.scenario for source, *_ in results.conditions]
    counts = Counter(map(format_scenario, set(scenarios)))
    return [
        format_scenario(scenario, excluded_key) if counts[format_scenario(scenario)] == 1 else str(scenario)
        for scenario in scenarios
    ]


def list_condition_titles(results: ResultSet) -> list[str]:
    return list(map(join_nonempty, list_dataset_titles(results), list_scenario_titles(results), strict=True))


def format_conditions(results: ResultSet) -> str:
    """Format the datasets, and the scenario if there is only one: "Wiki and MIRFlickr, 5 tasks"."""
    scenarios = set(list_scenario_titles(results))
    datasets = format_list(list_dataset_titles(results))
    return join_nonempty(datasets, scenarios.pop() if len(scenarios) == 1 else "")


def format_list(items: Iterable[str], conjunction: str = "and") -> str:
    """Join the distinct `items` as "A, B and C"."""
    *others, last = dict.fromkeys(items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def join_nonempty(*texts: str, separator: str = ", ") -> str:
    return separator.join(filter(None, texts))


def _format_method(spec: MethodSpec, is_short: bool, is_family: bool) -> str:
    name = spec.family if is_family else spec.title
    for key in ("database", "frozen_codes"):  # The qualifiers show these.
        name = name.replace(f" {format_settings({key: getattr(spec, key)})}", "")
    name = substitute_greek_letters(name, [*spec.changed, *spec.swept])
    word, letter = BASIS_MARKERS.get(spec.basis, ("", ""))
    qualifiers = join_nonempty(
        "" if is_short else word,
        "" if spec.database == "learned" else spec.database,
        "frozen" if spec.frozen_codes else "",
        "" if spec.mode == "online" else spec.mode,
    )
    return name + (letter if is_short else "") + (f" ({qualifiers})" if qualifiers else "")
