"""`check_method` passes the manual's examples, and each check detects an injected defect."""

import numpy as np
import pytest

from oscmfh.methods.base import About, Basis, Method
from oscmfh.methods.batch.base import BatchMethod, Trained
from oscmfh.testing import CHECKS, check_code_refresh_declaration, check_method, run_checks
from tests.methods.examples import get_example_source, get_tutorial_source
from tests.support import run_cli

RIDGE = '    ridge: float = parameter(1.0, "ridge of the regression", gt=0)\n'
TAKES_SPARSE = RIDGE, RIDGE + "    takes_sparse = True\n"
CODES = "codes = np.sign(chunk.labels @ self._words)"
FUNCTIONS = "        return [Linear("
PACKING = "np.packbits(codes > 0, axis=1)"
DECLARE_FROZEN = RIDGE, RIDGE + "    refreshes_codes = False\n"
DECLARE_REFRESHING = RIDGE, RIDGE + "    refreshes_codes = True\n"
REFRESH_CODES = "return np.vstack(self._codes)", "return np.roll(np.vstack(self._codes), 1, axis=0)"
GRAM = "gram += view.rows.T @ view.rows"


def insert_before(line, new):
    """Return the (old, new) replacement that inserts the statement `new` before `line`."""
    indent = line[: len(line) - len(line.lstrip())] or " " * 8
    return line, f"{indent if line.startswith(' ') else ''}{new}\n{indent}{line.lstrip()}"


# For each check, the edits that inject into the tutorial a defect which it must detect.
DEFECTS = {
    "check_metadata": [('parameter(1.0, "ridge of the regression", gt=0)', "1.0")],
    "check_code_format": [(PACKING, "codes")],
    "check_seed_reproducibility": [("self._rng.", "np.random.")],
    "check_encoding_has_no_side_effects": [insert_before(FUNCTIONS, "self._words = -self._words")],
    "check_sparse_dense_equivalence": [TAKES_SPARSE],
    "check_mixed_storage_formats": [
        TAKES_SPARSE,
        insert_before(CODES, "chunk.views[1].rows.toarray()"),
    ],
    "check_input_isolation": [
        TAKES_SPARSE,
        insert_before(CODES, "chunk.views[0].rows -= chunk.views[0].mean"),
    ],
    "check_query_independence": [
        ("[Linear(ridge_solve(g, self.ridge, s))", "[lambda x, s=s: (x - x.mean(axis=0)) @ s")
    ],
    "check_retrieval_above_chance": [(PACKING, "np.packbits(codes < 0, axis=1)")],
    "check_degenerate_chunks": [(GRAM, "gram += np.corrcoef(view.rows.T)")],
    "check_large_collinear_features": [insert_before(FUNCTIONS, "np.linalg.cholesky(self._grams[0])")],
    "check_unlabelled_rows": [(CODES, CODES + " / chunk.labels.sum(axis=1, keepdims=True)")],
    "check_new_classes": [("chunk.classes - len(self._words)", "0 if self.rounds_ else chunk.classes")],
    "check_save_and_load": [insert_before(CODES, "self._seen = {chunk.count}")],
    "check_fit_resets_state": [(RIDGE, RIDGE + "    _codes = []\n"), ("        self._codes = []\n", "")],
    "check_code_refresh_declaration": [DECLARE_FROZEN, REFRESH_CODES],
    "check_incomplete_rows": [(RIDGE, RIDGE + "    accepts_incomplete_rows = True\n")],
}


def write_edited_tutorial(directory, edits):
    source = get_tutorial_source()
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    (directory / "codewords.py").write_text(source)
    return f"{directory}/codewords.py:CodeWords"


@pytest.mark.parametrize("name", ["CodeWords", "KernelWords", "MaskedWords", "NetWords"])
def test_documentation_examples_pass_checks(name, tmp_path):
    if name == "NetWords":
        pytest.importorskip("torch")
    (tmp_path / "examples.py").write_text(get_example_source(name))
    check_method(f"{tmp_path}/examples.py:{name}")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_check_detects_injected_defect(check, tmp_path):
    errors = dict(run_checks(write_edited_tutorial(tmp_path, DEFECTS[check])))
    assert errors[check.removeprefix("check_").replace("_", " ")]


@pytest.mark.parametrize(
    ("edits", "is_valid"),
    [
        ([], True),
        ([REFRESH_CODES], True),
        ([DECLARE_FROZEN], True),
        ([DECLARE_REFRESHING, REFRESH_CODES], True),
        ([DECLARE_REFRESHING], False),
    ],
)
def test_refresh_declaration_is_optional_and_verified(edits, is_valid, tmp_path):
    assert (
        dict(run_checks(write_edited_tutorial(tmp_path, edits)))["code refresh declaration"] is None
    ) == is_valid


def test_batch_method_with_stable_codes_needs_no_declaration():
    class ConstantCodes(BatchMethod):
        about = About("ConstantCodes", "A test", Basis.OWN)

        def _train(self, chunk, rng):
            return Trained([], [np.zeros((chunk.count, self.bits // 8), np.uint8)])

    check_code_refresh_declaration(ConstantCodes)


def test_sparse_in_place_addition_is_reported(tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)fails 1 of .*text queries differ between sparse"):
        check_method(write_edited_tutorial(tmp_path, [TAKES_SPARSE]))


def test_codes_with_identical_bits_are_scored_and_not_rejected_as_unpacked(tmp_path):
    edits = [(PACKING, "np.packbits(np.repeat(chunk.labels[:, :1], self.bits, axis=1) > 0, axis=1)")]
    edits.append(("[Linear(ridge_solve(g, self.ridge, s))", "[Linear(0 * s)"))
    errors = dict(run_checks(write_edited_tutorial(tmp_path, edits)))
    assert "where chance is" in str(errors["retrieval above chance"])


def test_abstract_class_is_reported():
    with pytest.raises(AssertionError, match=r"must define _database_codes, _hash_functions"):
        check_method(type("Unfinished", (Method,), {}))


def test_cli_accepts_valid_method(tmp_path):
    output = run_cli("check", write_edited_tutorial(tmp_path, []), "--set", "ridge=2").output
    assert f"{len(CHECKS)} of {len(CHECKS)} checks passed" in output


def test_cli_reports_line_number_of_exception(tmp_path):
    name = write_edited_tutorial(tmp_path, [(CODES, "codes = chunk.label")])
    line = get_tutorial_source().splitlines().index(" " * 8 + CODES) + 1
    assert f"no attribute 'label' (codewords.py, line {line})" in run_cli("check", name, status=1).output


def test_cli_rejects_unknown_parameter(tmp_path):
    assert (
        "did you mean 'ridge'"
        in run_cli("check", write_edited_tutorial(tmp_path, []), "--set", "rige=2", status=2).output
    )
