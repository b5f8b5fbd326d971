"""The metrics and their names. Each returns one score per query, which is 0 if no item is relevant."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import ClassVar

import numpy as np

from oscmfh.retrieval import tie_aware
from oscmfh.retrieval.ranking import Rankings
from oscmfh.retrieval.tie_aware import divide_by_count
from oscmfh.utils.errors import InputError

_CUTOFF = r"([1-9][0-9]{0,11})"
_RADIUS = r"(?:r|radius)(\d{1,6})"


@dataclass(frozen=True)
class Metric(ABC):
    """A retrieval metric. To add one, subclass this and list the subclass in `_METRIC_CLASSES`.

    A subclass's constructor receives the capture groups of its `pattern`.

    Attributes:
        name: The canonical spelling.
        description: The definition, as printed in table notes.
        depth: The number of columns of `Rankings.top_gains` that the metric reads.
        curve: The name of the curve that contains the metric as a point, or None for a scalar metric.
        x: The metric's x coordinate on `curve`.
    """

    name: str
    description: str
    depth: int = 0
    curve: str | None = None
    x: float = 0

    pattern: ClassVar[str]
    examples: ClassVar[tuple[str, ...]]
    # True if the metric uses Hamming distances, and is thus undefined for the baseline rankings.
    needs_distances: ClassVar[bool] = False

    @abstractmethod
    def compute_ordered_scores(self, rankings: Rankings) -> np.ndarray:
        """Return the per-query scores with ties broken by database order."""

    @abstractmethod
    def score_expected(self, rankings: Rankings) -> np.ndarray:
        """Return the per-query scores averaged over all orders of tied items."""


class AveragePrecision(Metric):
    """The sum of the precisions at the relevant ranks (Eq 47), divided as `convention` specifies."""

    pattern = rf"map(?:@(?:all|{_CUTOFF}(?::(found|walk|min|trec))?))?"
    examples = "map", "map@100", "map@100:walk", "map@100:min", "map@100:trec"

    def __init__(self, k: str | None, convention: str | None) -> None:
        self.k, self.convention = int(k) if k else None, convention or "found"
        if self.k is None:
            super().__init__("map", "mAP over the whole ranking")
            return
        description = {
            "found": f"mAP of the top {k}, divided by the relevant items found there",
            "walk": f"mAP of the first {k} relevant items, however deep",
            "min": f"mAP of the top {k}, divided by min({k}, all relevant items)",
            "trec": f"mAP of the top {k}, divided by all relevant items",
        }[self.convention]
        name = f"map@{k}" if self.convention == "found" else f"map@{k}:{convention}"
        super().__init__(name, description, depth=0 if convention == "walk" else self.k)

    def compute_ordered_scores(self, rankings: Rankings) -> np.ndarray:
        if not self.depth:
            hits = np.minimum(rankings.relevant_counts, self.k or rankings.length)
            return divide_by_count(rankings.sum_precisions(hits), hits)
        is_hit = rankings.top_gains[:, : self.k] > 0
        cumulative_hits = is_hit.cumsum(axis=1)
        total = (cumulative_hits * is_hit / np.arange(1, is_hit.shape[1] + 1)).sum(axis=1)
        if self.convention == "found":
            return divide_by_count(total, cumulative_hits[:, -1])
        return self._normalize_sum(total, rankings)

    def score_expected(self, rankings: Rankings) -> np.ndarray:
        if self.k and self.convention == "found":
            return tie_aware.compute_mean_precision_in_top(rankings, self.k)
        if self.k and self.convention == "walk":
            return self._normalize_sum(tie_aware.sum_precisions_at_first_hits(rankings, self.k), rankings)
        top_counts = rankings.tie_groups.count_in_top(self.k or rankings.length)
        return self._normalize_sum(
            tie_aware.sum_precisions_by_group(rankings, top_counts).sum(axis=1), rankings
        )

    def _normalize_sum(self, total: np.ndarray, rankings: Rankings) -> np.ndarray:
        if self.k is None or self.convention == "trec":
            return divide_by_count(total, rankings.relevant_counts)
        return divide_by_count(total, np.minimum(rankings.relevant_counts, self.k))


class PrecisionRecallAtK(Metric):
    """The hit count in the top k, divided by k for precision or by the relevant count for recall."""

    pattern = rf"(precision|p|recall)@{_CUTOFF}(:curve|)"
    examples = "precision@100", "recall@100", "precision:curve"

    def __init__(self, measure: str, k: str, suffix: str) -> None:
        self.measure, self.k = "precision" if measure == "p" else measure, int(k)
        super().__init__(
            f"{self.measure}@{k}{suffix}",
            f"{self.measure} of the top {k}",
            depth=self.k,
            curve=f"{self.measure}:curve" if suffix else None,
            x=self.k,
        )

    def compute_ordered_scores(self, rankings: Rankings) -> np.ndarray:
        return self._normalize_hits(np.count_nonzero(rankings.top_gains[:, : self.k], axis=1), rankings)

    def score_expected(self, rankings: Rankings) -> np.ndarray:
        groups = rankings.tie_groups
        hits = divide_by_count(groups.hit_counts * groups.count_in_top(self.k), groups.item_counts)
        return self._normalize_hits(hits.sum(axis=1), rankings)

    def _normalize_hits(self, hits: np.ndarray, rankings: Rankings) -> np.ndarray:
        if self.measure == "precision":
            return divide_by_count(hits, min(self.k, rankings.length))
        return divide_by_count(hits, rankings.relevant_counts)


class PrecisionRecallAtRadius(Metric):
    """Precision or recall of all items within a Hamming radius. It is independent of the tie rule."""

    pattern = rf"(precision|recall)@{_RADIUS}(:curve|)"
    examples = "precision@r2", "recall@r2", "pr:radius"
    needs_distances = True

    def __init__(self, measure: str, radius: str, suffix: str) -> None:
        self.measure, self.radius = measure, int(radius)
        super().__init__(
            f"{measure}@r{self.radius}{suffix}",
            f"{measure} within Hamming radius {self.radius}, 0 if no item is within it",
            curve="pr:radius" if suffix else None,
            x=self.radius,
        )

    def compute_ordered_scores(self, rankings: Rankings) -> np.ndarray:
        hits = _sum_within_radius(rankings.tie_groups.hit_counts, self.radius)
        if self.measure == "precision":
            return divide_by_count(hits, _sum_within_radius(rankings.tie_groups.item_counts, self.radius))
        return divide_by_count(hits, rankings.relevant_counts)

    score_expected = compute_ordered_scores


class RadiusAveragePrecision(Metric):
    """The mean precision at the relevant items within a Hamming radius, ranked by Hamming distance."""

    pattern = rf"map@{_RADIUS}"
    examples = ("map@r2",)
    needs_distances = True

    def __init__(self, radius: str) -> None:
        self.radius = int(radius)
        description = f"mAP within Hamming radius {self.radius}, 0 if no relevant item is within it"
        super().__init__(f"map@r{self.radius}", description)

    def compute_ordered_scores(self, rankings: Rankings) -> np.ndarray:
        hits = _sum_within_radius(rankings.tie_groups.hit_counts, self.radius)
        return divide_by_count(rankings.sum_precisions(hits), hits)

    def score_expected(self, rankings: Rankings) -> np.ndarray:
        sums = tie_aware.sum_precisions_by_group(rankings, rankings.tie_groups.item_counts)
        hits = _sum_within_radius(rankings.tie_groups.hit_counts, self.radius)
        return divide_by_count(_sum_within_radius(sums, self.radius), hits)


def _sum_within_radius(values_by_distance: np.ndarray, radius: int) -> np.ndarray:
    return values_by_distance[:, : radius + 1].sum(axis=1)


class PrecisionAtRecall(Metric):
    """A point of the precision–recall curve: the precision at the first rank that reaches the recall `x`."""

    pattern = r"pr@(1(?:\.0*)?|0?\.\d{0,3}[1-9]0*)"
    examples = "pr", "pr@0.5"

    def __init__(self, recall: str) -> None:
        x = float(recall)
        super().__init__(
            f"pr@{x:g}", f"precision at the first rank that reaches recall {x:g}", curve="pr", x=x
        )

    def compute_ordered_scores(self, rankings: Rankings) -> np.ndarray:
        hits = _count_required_hits(rankings, self.x)
        return divide_by_count(hits, rankings.hit_ranks[np.arange(len(hits)), hits])

    def score_expected(self, rankings: Rankings) -> np.ndarray:
        hits = _count_required_hits(rankings, self.x)
        return tie_aware.sum_precisions_at_hits(rankings, hits, hits)


def _count_required_hits(rankings: Rankings, recall: float) -> np.ndarray:
    # Integer arithmetic, since 0.55 · 100 rounds up to 56 in floating point.
    required_hits: np.ndarray = -(-round(recall * 10_000) * rankings.relevant_counts // 10_000)
    return required_hits


class InterpolatedPrecision(Metric):
    """A point of the interpolated curve: the highest precision at the recall `x` or any higher one."""

    pattern = rf"{PrecisionAtRecall.pattern}:interpolated"
    examples = ("pr:interpolated",)

    def __init__(self, recall: str) -> None:
        x = float(recall)
        description = f"the highest precision at recall {x:g} or above"
        super().__init__(f"pr@{x:g}:interpolated", description, curve="pr:interpolated", x=x)

    def compute_ordered_scores(self, rankings: Rankings) -> np.ndarray:
        hits = _count_required_hits(rankings, self.x)
        precisions: np.ndarray = rankings.interpolated_precisions[np.arange(len(hits)), hits]
        return precisions

    def score_expected(self, rankings: Rankings) -> np.ndarray:
        """The mean of a maximum has no closed form, so each tie group is retrieved as a unit."""
        groups = rankings.tie_groups
        hits, items = groups.hit_counts.cumsum(axis=1), groups.item_counts.cumsum(axis=1)
        reaches_recall = hits >= _count_required_hits(rankings, self.x)[:, None]
        precisions: np.ndarray = np.where(reaches_recall, divide_by_count(hits, items), 0).max(axis=1)
        return precisions


class NDCG(Metric):
    """Σ gain / log₂(rank + 1) over the top k, divided by its maximum over all orders of the database.

    The gain is the Jaccard overlap of the query's and the item's label sets, or a relevance matrix's grade.
    """

    pattern = rf"ndcg@{_CUTOFF}"
    examples = ("ndcg@100",)

    def __init__(self, k: str) -> None:
        self.k = int(k)
        description = f"NDCG of the top {k}, with the Jaccard overlap of label sets as gain"
        super().__init__(f"ndcg@{k}", description, depth=self.k)

    def compute_ordered_scores(self, rankings: Rankings) -> np.ndarray:
        dcg = rankings.top_gains[:, : self.k] @ self._compute_discounts(rankings)
        return self._normalize_dcg(dcg, rankings)

    def score_expected(self, rankings: Rankings) -> np.ndarray:
        item_counts = rankings.tie_groups.item_counts
        prefix_sums = np.append(0, self._compute_discounts(rankings).cumsum())
        group_ends = np.minimum(item_counts.cumsum(axis=1), len(prefix_sums) - 1)
        group_discounts = np.diff(prefix_sums[group_ends], axis=1, prepend=0)
        mean_gains = divide_by_count(rankings.tie_group_gains, item_counts)
        return self._normalize_dcg((mean_gains * group_discounts).sum(axis=1), rankings)

    def _compute_discounts(self, rankings: Rankings) -> np.ndarray:
        return 1 / np.log2(np.arange(min(self.k, rankings.length)) + 2)

    def _normalize_dcg(self, dcg: np.ndarray, rankings: Rankings) -> np.ndarray:
        ideal = rankings.compute_ideal_dcg(self._compute_discounts(rankings))
        ndcg: np.ndarray = dcg / np.where(ideal > 0, ideal, 1)
        return ndcg


class HitRate(Metric):
    """1 if the top k contain a relevant item, and otherwise 0. Image–text retrieval papers call it R@K."""

    pattern = rf"hit@{_CUTOFF}"
    examples = ("hit@1",)

    def __init__(self, k: str) -> None:
        self.k = int(k)
        super().__init__(
            f"hit@{k}", f"the fraction of queries with a relevant item in the top {k}", depth=self.k
        )

    def compute_ordered_scores(self, rankings: Rankings) -> np.ndarray:
        return np.asarray(rankings.top_gains[:, : self.k].any(axis=1), np.float64)

    def score_expected(self, rankings: Rankings) -> np.ndarray:
        return tie_aware.compute_hit_probability(rankings, self.k)


class ReciprocalRank(Metric):
    """1 / the rank of the first relevant item, which equals the precision at that item."""

    pattern = "mrr"
    examples = ("mrr",)

    def __init__(self) -> None:
        super().__init__("mrr", "the mean reciprocal rank of the first relevant item")

    def compute_ordered_scores(self, rankings: Rankings) -> np.ndarray:
        return rankings.sum_precisions(np.minimum(rankings.relevant_counts, 1))

    def score_expected(self, rankings: Rankings) -> np.ndarray:
        return tie_aware.sum_precisions_at_first_hits(rankings, 1)


_METRIC_CLASSES: list[type[Metric]] = [
    AveragePrecision,
    PrecisionRecallAtK,
    PrecisionRecallAtRadius,
    RadiusAveragePrecision,
    PrecisionAtRecall,
    InterpolatedPrecision,
    NDCG,
    HitRate,
    ReciprocalRank,
]


def parse_metric(name: str) -> Metric:
    """Return the metric called `name`, ignoring case and spaces, or raise an InputError."""
    spelling = str(name).lower().replace(" ", "")
    if metric := _find_metric(spelling):
        return metric
    if match := re.fullmatch(rf"r@{_CUTOFF}", spelling):
        k = match[1]
        raise InputError(
            f"the metric {name!r} is ambiguous; use 'hit@{k}' for the fraction of queries with a "
            f"relevant item in the top {k}, or 'recall@{k}' for the fraction of relevant items there"
        )
    examples = [example for cls in _METRIC_CLASSES for example in cls.examples]
    # Only the part before "@" is corrected. Another cut-off or radius would be another metric.
    prefix, separator, suffix = spelling.partition("@")
    known_prefixes = {example.partition("@")[0] for example in examples}
    for candidate in get_close_matches(prefix, known_prefixes, cutoff=0.65):
        suggestion = candidate + separator + suffix
        if _find_metric(suggestion) or (":" in prefix and suggestion in examples):
            raise InputError(f"unknown metric {name!r}; did you mean {suggestion!r}?")
    raise InputError(
        f"unknown metric {name!r}; choose from {', '.join(examples)} "
        "(@100 is any positive integer cut-off, and @r2 any Hamming radius)"
    )


def _find_metric(spelling: str) -> Metric | None:
    for cls in _METRIC_CLASSES:
        if match := re.fullmatch(cls.pattern, spelling):
            constructor: Callable[..., Metric] = cls  # Each subclass has its own signature.
            return constructor(*match.groups())
    return None


def parse_metrics(names: str | Iterable[str], bits: int = 128) -> list[Metric]:
    """Return the distinct metrics of `names` in order. Curves expand to points, up to the radius `bits`."""
    names = [names] if isinstance(names, str) else names
    expanded_names = [point for name in names for point in _expand_curve(str(name), bits)]
    if not expanded_names:
        raise InputError("`metrics` is empty; pass at least one name, such as map@100")
    return list(dict.fromkeys(map(parse_metric, expanded_names)))


def _expand_curve(name: str, bits: int) -> list[str]:
    recalls = [step / 20 for step in range(1, 21)]
    match name.lower().replace(" ", ""):
        case "pr":
            return [f"pr@{recall:g}" for recall in recalls]
        case "pr:interpolated":
            return [f"pr@{recall:g}:interpolated" for recall in recalls]
        case "pr:radius":
            # Every radius up to 128 bits, and at most 128 more, evenly spaced, for longer codes.
            radii = [*range(min(bits, 128)), *range(128, bits, -(-bits // 128)), bits]
            return [f"{measure}@r{radius}:curve" for radius in radii for measure in ("precision", "recall")]
        case "precision:curve":
            return [f"precision@{count}:curve" for count in (1, 10, *range(50, 1001, 50))]
    return [name]
