"""Frozen codes, incomplete rows, tie rules and input scales, against direct loops over `partial_fit`."""

from dataclasses import replace

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from oscmfh import InputError, evaluate, make_method
from oscmfh.data.scenarios import draw_class_tasks
from oscmfh.experiment.storage.run_store import RunStore
from oscmfh.methods.builtin import BUILT_IN
from tests.experiment.support import ClassCodes, make_spy_class, run_and_count
from tests.support import get_data_file, make_small_dataset

pytestmark = pytest.mark.usefixtures("no_figures")

DATA = make_small_dataset()
SETTINGS = {"dataset": DATA, "methods": ClassCodes, "chunk_size": 60, "bits": 8, "seeds": 1, "metrics": "map"}
CHUNKS = np.random.default_rng(0).permutation(240).reshape(4, 60)
DIRECTIONS = {"i2t": ("image", "text"), "t2i": ("text", "image")}


def remove_modalities(pairs, seed):
    """Mark a third of the rows as without an image, and a third as without a text."""
    missing = np.random.default_rng(seed).integers(3, size=len(pairs))
    return replace(pairs, has_image=missing != 0, has_text=missing != 1)


INCOMPLETE = replace(DATA, train=remove_modalities(DATA.train, 1), queries=remove_modalities(DATA.queries, 2))


@pytest.mark.parametrize("name", [name for name in BUILT_IN if make_method(name).is_online])
def test_frozen_codes_equal_direct_loop(tmp_path, name):
    methods = [{"name": name, "database": database} for database in ("learned", "encoded")]
    report, _ = run_and_count(
        SETTINGS, tmp_path, methods=methods, frozen_codes=True, rounds=[2, 4], features="as-is"
    )
    method, expected = make_method(name, bits=8), {}
    for indices in CHUNKS:
        pairs = DATA.train.take(indices)
        method.partial_fit(pairs.image, pairs.text, pairs.labels)
        for direction, (_, target) in DIRECTIONS.items():
            blocks = method.database_codes(target)[-60:], method.encode_items(getattr(pairs, target), target)
            expected.setdefault(direction, []).append(np.array(blocks))
    for database_index, cell in enumerate(report.results.sources[0].manifest.cells):
        result = RunStore(tmp_path).load_result(cell.key)
        for direction, (query, _) in DIRECTIONS.items():
            codes = np.hstack(expected[direction])[database_index]
            assert np.array_equal(result.get_codes(2, direction)[1], codes[:120])
            assert np.array_equal(result.get_codes(4, direction)[1], codes)
            assert np.array_equal(
                result.get_codes(4, direction)[0], method.encode(getattr(DATA.queries, query), query)
            )


def test_table_shows_method_frozen_and_refreshed(tmp_path):
    methods = ["oscmfh", {"name": "oscmfh", "frozen_codes": True}, "doch"]
    report, _ = run_and_count(SETTINGS, tmp_path, methods=methods)
    scores = report.scores.query("direction == 'i2t'")
    assert scores.method.tolist() == ["oscmfh", "oscmfh frozen_codes=true", "doch"]
    assert scores.method_title.tolist() == ["OSCMFH", "OSCMFH (frozen)", "DOCH"]
    assert scores.value.nunique() == 3
    assert "rewrite the database codes of earlier rows in OSCMFH." in report.text("markdown")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": replace(DATA, database=DATA.train)}, "does not arrive in rounds"),
        ({"methods": {"codes": "theirs.mat", "label": "Theirs"}}, "these codes may not be frozen"),
    ],
)
def test_inapplicable_frozen_codes_are_rejected(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run_and_count(SETTINGS, tmp_path, frozen_codes=True, **changes)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("database", ["learned", "encoded", "same-modality"])
def test_incomplete_rows_score_as_in_direct_loop(tmp_path, database, is_frozen):
    report, _ = run_and_count(
        SETTINGS, tmp_path, dataset=INCOMPLETE, database=database, frozen_codes=is_frozen
    )
    train, queries, order = INCOMPLETE.train, INCOMPLETE.queries, CHUNKS.ravel()
    is_complete = train.has_image & train.has_text
    for direction, (query, target) in DIRECTIONS.items():
        target = query if database == "same-modality" else target
        method, codes = ClassCodes(bits=8), np.zeros((240, 1), np.uint8)
        for indices in CHUNKS:
            pairs = train.take(indices[is_complete[indices]])
            method.partial_fit(pairs.image, pairs.text, pairs.labels)
            encoded = indices if is_frozen else order
            codes[encoded] = method.encode(getattr(train, target)[encoded], target)
        if database == "learned":
            codes[order[is_complete[order]]] = method.database_codes()
        items = order[getattr(train, f"has_{target}")[order]]
        selected = queries.take(np.flatnonzero(getattr(queries, f"has_{query}")))
        labels = selected.labels, train.labels[items]
        expected = evaluate(method.encode(getattr(selected, query), query), codes[items], *labels, "map")
        assert report.scores.query(f"direction == {direction!r}").value.item() == pytest.approx(
            expected["map"]
        )
        tied_codes = (np.zeros((len(each), 1), np.uint8) for each in labels)
        baseline = report.results.baselines.query(f"baseline == 'random' and direction == {direction!r}")
        assert baseline.value.item() == pytest.approx(
            evaluate(*tied_codes, *labels, "map", "expected")["map"]
        )


def test_only_declaring_method_receives_incomplete_rows(tmp_path):
    received = {False: [], True: []}
    spy = make_spy_class(lambda method, chunk: received[method.accepts_incomplete_rows].append(chunk))
    declaring = type("Declaring", (spy,), {"accepts_incomplete_rows": True})
    report, _ = run_and_count(
        SETTINGS, tmp_path, methods=[spy, declaring], scenario={"missing_modalities": 0.4}
    )
    assert not report.failures
    for complete, whole in zip(received[False], received[True], strict=True):
        assert (complete.count, whole.count) == (36, 60)
        assert [mask.sum() for mask in whole.masks] == [48, 48]
        assert np.array_equal(complete.pairs.image, whole.pairs.image[np.logical_and(*whole.masks)])


def test_chunk_without_complete_pair_is_encoded(tmp_path):
    data = replace(DATA, train=replace(DATA.train, has_text=np.arange(240) // 60 != 1))
    report, _ = run_and_count(SETTINGS, tmp_path, dataset=data, order="file", frozen_codes=True, rounds="all")
    scores = report.scores.query("direction == 'i2t'").value.tolist()
    assert len(scores) == 4 and scores[0] == scores[1] != scores[2]


def test_stream_without_complete_pair_fails_with_reason(tmp_path):
    report, _ = run_and_count(SETTINGS, tmp_path, scenario={"missing_modalities": 1})
    assert "no row so far has both modalities" in report.failures[0]


def test_selection_ignores_placeholder_features(tmp_path):
    def scramble(pairs):
        return replace(pairs, image=np.where(pairs.has_image[:, None], pairs.image, 7.0))

    settings = SETTINGS | {"methods": {"name": "oscmfh", "gamma": [1e-3, 10]}, "select": "map"}
    scrambled = replace(INCOMPLETE, train=scramble(INCOMPLETE.train), queries=scramble(INCOMPLETE.queries))
    first, _ = run_and_count(settings, tmp_path / "first", dataset=INCOMPLETE)
    second, _ = run_and_count(settings, tmp_path / "second", dataset=scrambled)
    assert_frame_equal(first.results.choices, second.results.choices)
    assert_frame_equal(first.scores, second.scores)
    # Validation scores are those of a plain run whose queries are the held-out rows.
    held_out, _ = run_and_count(
        SETTINGS, tmp_path / "held-out", dataset=INCOMPLETE.for_validation(48), methods=settings["methods"]
    )
    expected = held_out.scores.groupby("method", sort=False).value.mean()
    assert first.results.choices.value.tolist() == pytest.approx(expected.tolist())


def test_named_tasks_hide_label_columns_and_follow_class_names(tmp_path):
    widths = []
    spy = make_spy_class(lambda method, chunk: widths.append(chunk.classes))
    scenario = {"task_classes": [["e", "b"], ["a", "c", "d"]]}
    data = replace(DATA, class_names=list("abcde"))
    run_and_count(SETTINGS, tmp_path / "spy", dataset=data, methods=spy, scenario=scenario, chunk_size="all")
    assert widths == [2, 5]
    for names in ("abcde", "edcba"):
        data = replace(DATA, class_names=list(names))
        assert (
            run_and_count(SETTINGS, tmp_path / "out", dataset=data, methods="doch", scenario=scenario)[1] == 1
        )


def test_named_tasks_can_be_swept(tmp_path):
    class_tasks = draw_class_tasks(5, 2, seed=0)
    groups = [np.flatnonzero(class_tasks == task).tolist() for task in range(2)]
    swept, _ = run_and_count(SETTINGS, tmp_path / "swept", scenario={"task_classes": [groups, groups[::-1]]})
    drawn, _ = run_and_count(SETTINGS, tmp_path / "drawn", scenario={"tasks": 2})
    first, second = swept.results.split()
    assert first.scores.value.tolist() == drawn.scores.value.tolist() != second.scores.value.tolist()


SORTED = replace(DATA, train=DATA.train.take(np.argsort(DATA.train.labels.argmax(axis=1))))


@pytest.mark.parametrize(
    "changes", [{"scenario": {"tasks": 3}}, {"order": "by-class"}, {"dataset": SORTED, "order": "file"}]
)
def test_sorted_stream_gives_constant_codes_chance_scores(tmp_path, changes):
    class Constant(ClassCodes):
        def _database_codes(self, modality):
            return np.zeros_like(super()._database_codes(modality))

    report, _ = run_and_count(SETTINGS, tmp_path, methods=Constant, **changes)
    chance = report.results.baselines.query("baseline == 'random'").value.item()
    assert report.scores.value.tolist() == pytest.approx([chance, chance])
    in_order, _ = run_and_count(SETTINGS, tmp_path, methods=Constant, ties="order", **changes)
    assert in_order.scores.value[0] != pytest.approx(chance)


@pytest.mark.parametrize(
    ("dataset", "order", "expected"),
    [
        (DATA, "file", "order"),
        (SORTED, "shuffled", "order"),
        (replace(DATA, database=DATA.train), "shuffled", "order"),
        (replace(DATA, database=SORTED.train), "shuffled", "expected"),
    ],
)
def test_default_tie_rule_depends_on_scored_database_order(tmp_path, dataset, order, expected):
    report, _ = run_and_count(SETTINGS, tmp_path, dataset=dataset, order=order)
    assert report.results.config.ties == expected


def test_sorted_database_among_several_datasets_requires_tie_rule(tmp_path):
    settings = {key: value for key, value in SETTINGS.items() if key != "dataset"}
    settings |= {"datasets": [replace(SORTED, name="sorted"), DATA], "order": "file"}
    with pytest.raises(InputError, match=r"sorted is sorted by class.*`ties: expected`"):
        run_and_count(settings, tmp_path)
    assert run_and_count(settings, tmp_path, ties="expected")[0].results.config.ties == "expected"


def test_method_receives_its_input_scale(tmp_path):
    radii = []
    spy = make_spy_class(lambda method, chunk: radii.append(np.sqrt(chunk.pairs.image.var(axis=0).sum())))
    scaled = type("Scaled", (spy,), {"input_scale": 1000.0})
    settings = SETTINGS | {"chunk_size": "all"}
    report, _ = run_and_count(settings, tmp_path, methods=[spy, scaled])
    run_and_count(settings, tmp_path, methods=scaled, features="as-is")
    original = np.sqrt(DATA.train.image.var(axis=0).sum())
    assert radii == pytest.approx([original, 1000, original], rel=0.01)
    assert "For Scaled (1000)" in report.text("markdown")


def test_wiki_reference_values(tmp_path):
    get_data_file("wiki")
    settings = {"dataset": "wiki", "bits": 32, "seeds": 2, "metrics": "map", "ties": "expected"}
    report, _ = run_and_count(settings, tmp_path, methods=[{"name": "oscmfh", "frozen_codes": True}, "docmh"])
    frozen, docmh = report.summary["mean"].to_numpy().reshape(2, 2)
    assert frozen == pytest.approx([0.330, 0.694], abs=0.003)
    unscaled, _ = run_and_count(settings, tmp_path, methods="docmh", features="as-is")
    assert docmh[0] > unscaled.summary["mean"][0] + 0.05
