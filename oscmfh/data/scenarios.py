"""Scenarios: seeded transformations of the training stream, such as label noise or missing modalities.

A scenario changes only the input of methods, never the ground truth. Each transformation has its own random
generator, which depends on the seed alone, so enabling one does not change the draws of another.

A scenario is one subclass of `StreamTransform` in this module, from which its config key, sweeps, column
titles, note and figure follow. Transformations apply in the order of their definitions.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, fields, make_dataclass
from fractions import Fraction
from types import get_original_bases
from typing import Annotated, Any, ClassVar, Literal, get_args

import numpy as np
from pydantic import Field, PositiveInt

from oscmfh.data.dataset import Dataset
from oscmfh.data.labels import ClassName, as_class_name
from oscmfh.data.stream_layout import StreamLayout, count_chunks
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error

type Proportion = Annotated[float, Field(ge=0, le=1)]
type SplitMode = Literal["given", "random"]
type ClassGroups = tuple[tuple[ClassName, ...], ...]


@dataclass(frozen=True)
class StreamTransform[Value](ABC):
    """One scenario key with its configured `value`, which the config validates as the type `Value`.

    Attributes:
        key: The key in a config's `scenario` section, and the field of `Scenario`.
        generator_id: Selects its generator, `default_rng([seed, generator_id])`. 0 is the stream order's and
            1 is the methods'. Keys are printed in this order.
        default: The value that disables the transformation.
        title: The template of a column's title, with `value` and, for a number, its `percent`.
        note: The sentences that define the key below the tables.
        axis_title: For a fraction, its noun phrase. A sweep then has a figure with the fraction as x axis.
        selects_rows: Whether the seed decides which queries and database rows are scored.
    """

    key: ClassVar[str]
    generator_id: ClassVar[int]
    default: ClassVar[object] = 0.0
    title: ClassVar[str]
    note: ClassVar[str]
    axis_title: ClassVar[str] = ""
    selects_rows: ClassVar[bool] = False
    value: Value

    @classmethod
    def make_generator(cls, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, cls.generator_id])

    def format_title(self) -> str:
        percent = f"{100 * self.value:g}%" if isinstance(self.value, int | float) else ""
        return self.title.format(value=self.value, percent=percent)

    def check(self, dataset: Dataset) -> None:  # noqa: B027
        """Raise `InputError` if the transformation cannot be applied to `dataset`."""

    @abstractmethod
    def apply(self, layout: StreamLayout, rng: np.random.Generator) -> None:
        """Modify `layout` in place."""


class RandomQuerySplit(StreamTransform[SplitMode]):
    """Draw the same number of queries from the training and query rows together."""

    key, generator_id, default = "split", 4, "given"
    title, selects_rows = "random split", True
    note = "With a random split, each seed drew its own queries from all the rows, not the given ones."

    def check(self, dataset: Dataset) -> None:
        if dataset.database:
            raise InputError(
                "the dataset has a separate database, which could contain the new queries; "
                "remove `split: random`, or load the dataset without that database"
            )
        if dataset.seen_labels is not None:
            raise InputError(
                "the queries have no `seen_labels`, so they cannot become training rows; "
                "remove `split: random` or `seen_labels`"
            )

    def apply(self, layout: StreamLayout, rng: np.random.Generator) -> None:
        query_count = len(layout.dataset.queries)
        indices = rng.permutation(len(layout.dataset.train) + query_count)
        layout.set_split(np.sort(indices[query_count:]), np.sort(indices[:query_count]))


class RandomTasks(StreamTransform[PositiveInt]):
    """Class-incremental stream: shuffle the classes and divide them into `value` nearly equal tasks."""

    key, generator_id, default = "tasks", 3, None
    title = "{value} tasks"
    note = (
        "For tasks, the classes were shuffled and split into groups that arrive in sequence, and a row "
        "belongs to the task of its latest class. A round scores only the queries of the tasks so far."
    )

    def check(self, dataset: Dataset) -> None:
        if self.value > (class_count := dataset.train.labels.shape[1]):
            raise InputError(f"{self.value} tasks were requested, but there are only {class_count} classes")

    def apply(self, layout: StreamLayout, rng: np.random.Generator) -> None:
        layout.set_tasks(draw_class_tasks(layout.labels.shape[1], self.value, layout.seed))


class NamedTasks(StreamTransform[ClassGroups]):
    """Class-incremental stream: `value` lists each task's classes, by name or else by column index."""

    key, generator_id, default = "task_classes", 3, None
    note = (
        "For named tasks, the config's groups of classes arrive in sequence, and a row belongs to the task "
        "of its latest class. A round scores only the queries of the tasks so far."
    )

    def format_title(self) -> str:
        return f"{len(self.value)} named tasks"

    def check(self, dataset: Dataset) -> None:
        self._get_class_tasks(dataset)

    def apply(self, layout: StreamLayout, rng: np.random.Generator) -> None:
        layout.set_tasks(self._get_class_tasks(layout.dataset))

    def _get_class_tasks(self, dataset: Dataset) -> np.ndarray:
        class_names = list(map(as_class_name, dataset.class_names or range(dataset.train.labels.shape[1])))
        groups = [list(map(as_class_name, group)) for group in self.value]
        if not all(groups):
            raise InputError(f"task {groups.index([]) + 1} is empty; list at least one class in each task")
        for name, count in Counter(name for group in groups for name in group).items():
            if name not in class_names:
                raise make_unknown_name_error("class", name, map(str, class_names))
            if count > 1:
                raise InputError(f"class {name!r} is listed {count} times; list each class once")
        task_by_name = {name: task for task, group in enumerate(groups) for name in group}
        if unlisted := [str(name) for name in class_names if name not in task_by_name]:
            raise InputError(f"every class must be in a task, but these are in none: {', '.join(unlisted)}")
        return np.array([task_by_name[name] for name in class_names], np.int32)


class LabelFlip(StreamTransform[Proportion]):
    """Symmetric noise: in ⌊value × n⌋ rows, replace each label by one that the row does not have.

    Replacements are drawn uniformly from the classes that have arrived. If there are too few, a random
    subset of the row's labels is replaced.
    """

    key, generator_id = "label_flip", 5
    title, axis_title = "{percent} flipped", "flipped labels"
    note = (
        "With flipped labels, each label of that fraction of the training rows was replaced by a different "
        "one. Relevance is judged by the true labels."
    )

    def apply(self, layout: StreamLayout, rng: np.random.Generator) -> None:
        row_count = len(layout.labels)
        for index in rng.choice(row_count, count_fraction(row_count, self.value), replace=False):
            row = layout.labels[index]
            present = np.flatnonzero(row)
            absent = np.flatnonzero((row == 0) & (layout.class_tasks <= layout.row_tasks[index]))
            flip_count = min(len(present), len(absent))
            row[rng.permutation(present)[:flip_count]] = 0
            row[rng.permutation(absent)[:flip_count]] = 1


class LabelNoise(StreamTransform[Proportion]):
    """Set k = round(value × the number of ones) ones of the label matrix to 0, and k zeros to 1."""

    key, generator_id = "label_noise", 2
    title, axis_title = "{percent} noise", "label noise"
    note = (
        "With noise, that fraction of the ones in the training labels became zeros, and as many zeros "
        "became ones. Relevance is judged by the true labels."
    )

    def check(self, dataset: Dataset) -> None:
        self._count_flips(dataset.labels_for_training)

    def apply(self, layout: StreamLayout, rng: np.random.Generator) -> None:
        labels = layout.labels
        flip_count, ones = self._count_flips(labels), np.flatnonzero(labels)
        labels.flat[rng.choice(ones, flip_count, replace=False)] = 0
        # Listing the zeros takes too much memory. The nth is at index n plus the number of ones before it.
        ranks = rng.choice(labels.size - len(ones), flip_count, replace=False)
        labels.flat[ranks + np.searchsorted(ones - np.arange(len(ones)), ranks, side="right")] = 1

    def _count_flips(self, labels: np.ndarray) -> int:
        one_count = int(np.count_nonzero(labels))
        flip_count = round(self.value * one_count)
        if flip_count > labels.size - one_count:
            raise InputError(
                f"{self.value} would set {flip_count:,} zeros to 1, but the label matrix has only "
                f"{labels.size - one_count:,}; use a smaller value"
            )
        return flip_count


class HiddenLabels(StreamTransform[Annotated[float, Field(ge=0, lt=1)]]):
    """Remove the labels of the last ⌊value × n⌋ of each chunk's n rows."""

    key, generator_id = "hidden_labels", 2  # It draws nothing.
    title, axis_title = "{percent} hidden", "hidden labels"
    note = (
        "With hidden labels, that fraction of each chunk had no label, and stayed in the database. "
        "Relevance is judged by the true labels."
    )

    def apply(self, layout: StreamLayout, rng: np.random.Generator) -> None:
        for indices in layout.chunk_indices:
            layout.labels[indices[len(indices) - count_fraction(len(indices), self.value) :]] = 0


class MissingModalities(StreamTransform[Proportion]):
    """Remove one modality from ⌊value × n⌋ of each chunk's n rows: half lose the image, and half the text."""

    key, generator_id = "missing_modalities", 6
    title, axis_title, selects_rows = "{percent} incomplete", "incomplete rows", True
    note = "With incomplete rows, that fraction of each chunk's rows lost either the image or the text."

    def apply(self, layout: StreamLayout, rng: np.random.Generator) -> None:
        for indices in layout.chunk_indices:
            complete = indices[layout.masks[:, indices].all(axis=0)]
            selected = rng.permutation(complete)[: count_fraction(len(indices), self.value)]
            modalities = (np.arange(len(selected)) + rng.integers(2)) % 2
            layout.masks[modalities, selected] = False


TRANSFORMS: list[type[StreamTransform[Any]]] = StreamTransform.__subclasses__()


def _declare_field(transform: type[StreamTransform[Any]]) -> tuple[str, Any, object]:
    (value_type,) = get_args(get_original_bases(transform)[0])
    return transform.key, value_type | None if transform.default is None else value_type, transform.default


_ScenarioFields = make_dataclass(
    "ScenarioFields", map(_declare_field, sorted(TRANSFORMS, key=lambda cls: cls.generator_id)), frozen=True
)


@dataclass(frozen=True)
class Scenario(_ScenarioFields):  # type: ignore[misc, valid-type]
    """One value for each scenario key: a field per class of `TRANSFORMS`, constructed by keyword."""

    def __post_init__(self) -> None:
        if self.tasks and self.task_classes:
            raise InputError("`tasks` and `task_classes` both define the tasks; remove one of them")

    def __str__(self) -> str:
        settings = self.settings
        if self.task_classes:
            settings["task_classes"] = "/".join("+".join(map(str, group)) for group in self.task_classes)
        return " ".join(f"{key}={value}" for key, value in settings.items())

    @property
    def settings(self) -> dict[str, Any]:
        """The keys whose values are not the defaults."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != field.default
        }

    @property
    def is_default(self) -> bool:
        """Whether every key has its default value."""
        return not self.settings

    @property
    def task_count(self) -> int:
        """The number of tasks under `tasks` or `task_classes`, or 0."""
        return self.tasks or len(self.task_classes or ())

    @property
    def transforms(self) -> list[StreamTransform[Any]]:
        """The enabled transformations, in order of application."""
        settings = self.settings
        return [cls(settings[cls.key]) for cls in TRANSFORMS if settings.get(cls.key)]

    def count_chunks(self, row_count: int, chunk_size: int) -> int:
        """Return the number of rounds in a stream of `row_count` rows."""
        return count_chunks(row_count, chunk_size, self.task_count or 1)

    def check(self, dataset: Dataset) -> None:
        """Raise `InputError` if the scenario cannot be applied to `dataset`."""
        for transform in self.transforms:
            with add_error_context(transform.key):
                transform.check(dataset)


def draw_class_tasks(class_count: int, task_count: int, seed: int) -> np.ndarray:
    """Return each class's task index under `tasks: task_count` and `seed`."""
    columns = RandomTasks.make_generator(seed).permutation(class_count)
    class_tasks = np.empty(class_count, np.int32)
    for task, task_columns in enumerate(np.array_split(columns, task_count)):
        class_tasks[task_columns] = task
    return class_tasks


def count_fraction(row_count: int, fraction: float) -> int:
    """Return ⌊fraction × row_count⌋ in decimal arithmetic: 0.29 × 100 is below 29 in floating point."""
    return math.floor(Fraction(str(fraction)) * row_count)
