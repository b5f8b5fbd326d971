"""The conformance suite: `check_method` verifies the method contract of docs/extending.md.

Every check trains on a few hundred rows of generated data: 12 dense image features and 60 sparse tags.
"""

import copy
import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.data.dataset import Dataset, Pairs
from oscmfh.data.features import MODALITIES, iter_row_blocks, to_dense, to_sparse
from oscmfh.data.synthetic import DatasetShape, generate_dataset
from oscmfh.methods.base import Method
from oscmfh.methods.from_file import validate_method_class
from oscmfh.methods.registry import make_method
from oscmfh.persistence.saving import load_method, save_method
from oscmfh.retrieval.codes import unpack_bits
from oscmfh.retrieval.evaluation import evaluate
from oscmfh.utils.errors import InputError

# Creates an untrained method, with optional `bits` and `seed` arguments.
type MethodFactory = Callable[..., Method]

_BITS = 16
_CHUNK_SIZE = 60
# Sparse and dense products round differently, which can flip a bit whose value is near zero.
_MIN_BIT_AGREEMENT = 0.98
_MIN_GAIN_OVER_CHANCE = 0.1


class ContractViolationError(AssertionError):
    """A method violates the contract."""


def check_method(cls: type[Method] | str, /, **parameters: object) -> None:
    """Run every conformance check, and raise an AssertionError that lists the contract violations, if any.

    Args:
        cls: A subclass of `Method`, or a name that `make_method` accepts.
        **parameters: Overrides of its default parameters, such as fewer epochs.
    """
    failures = {name: error for name, error in run_checks(cls, **parameters) if error}
    if failures:
        lines = [f"- {name}: {describe_failure(error)}" for name, error in failures.items()]
        heading = f"{getattr(cls, '__name__', cls)} fails {len(failures)} of {len(CHECKS)} checks:"
        raise AssertionError("\n".join([heading, *lines])) from next(iter(failures.values()))


def run_checks(cls: type[Method] | str, /, **parameters: object) -> Iterator[tuple[str, Exception | None]]:
    """Yield each check's name with the exception that it raised, or None. Arguments as for `check_method`."""
    if not isinstance(cls, str):
        try:
            validate_method_class(cls)
        except InputError as error:
            raise ContractViolationError(str(error)) from None
    create_method = partial(make_method, cls, **{"bits": _BITS, **parameters})
    create_method()  # An unknown name or parameter is an InputError of the caller, not a failed check.
    for check in CHECKS:
        name = check.__name__.removeprefix("check_").replace("_", " ")
        try:
            check(create_method)
        except Exception as error:
            yield name, error
        else:
            yield name, None


def describe_failure(error: Exception) -> str:
    """Return a one-line description of the exception that a check raised."""
    return str(error) if isinstance(error, ContractViolationError) else f"{type(error).__name__}: {error}"


def check_metadata(create_method: MethodFactory) -> None:
    """The method has a title and a citation, and every parameter has a description."""
    method = create_method()
    _require(method.about.title and method.about.citation, "`about` requires a title and a citation")
    for field in dataclasses.fields(method):
        _require(field.metadata.get("doc"), f"declare {field.name} with parameter(default, doc)")


def check_code_format(create_method: MethodFactory) -> None:
    """Query and database codes are packed uint8 rows, for any code length."""
    queries = _get_multilabel_dataset().queries
    for bits in (4, 13, 130):
        method = create_method(bits=bits)
        for round_count, pairs in enumerate(_get_chunks()[:2], 1):
            _fit_chunks(method, [pairs])
            for modality in MODALITIES:
                codes = method.encode(getattr(queries, modality), modality)
                _require_packed_codes(codes, len(queries), bits, f"the {modality} hash function")
                codes = method.database_codes(modality)
                _require_packed_codes(codes, round_count * _CHUNK_SIZE, bits, "_database_codes")


def check_seed_reproducibility(create_method: MethodFactory) -> None:
    """Equal seeds give equal codes, and numpy's global generator is not used."""
    global_state = _get_global_random_state()
    first, second = (_fit_chunks(create_method(seed=3), _get_chunks()) for _ in range(2))
    _require_equal_codes(first, second, "two runs with the same seed differ; draw only from self._rng")
    _require(
        _get_global_random_state() == global_state,
        "the method uses numpy's global generator; draw only from self._rng",
    )


def check_encoding_has_no_side_effects(create_method: MethodFactory) -> None:
    """Requesting codes between rounds does not affect later rounds."""
    method = create_method()
    for pairs in _get_chunks():
        _compute_all_codes(_fit_chunks(method, [pairs]))
    _require_equal_codes(
        method,
        _fit_chunks(create_method(), _get_chunks()),
        "the codes differ if they were also requested in earlier rounds; "
        "_hash_functions and _database_codes must not change the state",
    )


def check_sparse_dense_equivalence(create_method: MethodFactory) -> None:
    """Sparse and dense copies of the same rows give the same codes, up to rounding."""
    sparse_run, dense_run, queries = create_method(), create_method(), _get_multilabel_dataset().queries
    for pairs in _get_chunks():
        sparse_run.learn(Chunk(copy.deepcopy(pairs)))
        dense_run.learn(Chunk(_to_dense_pairs(pairs)))
    expected, bits = _compute_all_codes(dense_run, _to_dense_pairs(queries)), dense_run.bits
    for name, codes in _compute_all_codes(sparse_run, queries).items():
        agreement = np.mean(unpack_bits(codes, bits) == unpack_bits(expected[name], bits))
        _require(
            agreement >= _MIN_BIT_AGREEMENT,
            f"{1 - agreement:.0%} of the bits of the {name} differ between sparse and dense copies of the "
            "same rows; note that `array += sparse` does not add in place, or remove takes_sparse",
        )


def check_mixed_storage_formats(create_method: MethodFactory) -> None:
    """A modality may be sparse in one chunk and dense in the next."""
    first, second, third = _get_chunks()[:3]
    dense_text = dataclasses.replace(second, text=to_dense(second.text) + 0.5)
    sparse_image = dataclasses.replace(third, image=to_sparse(np.where(third.image > 2, third.image, 0)))
    for chunks in ([first, dense_text, sparse_image], [dense_text, first]):
        _require_finite_values(_fit_chunks(create_method(), chunks))


def check_input_isolation(create_method: MethodFactory) -> None:
    """The method neither modifies a chunk's arrays nor retains references to them."""
    method = create_method()
    for pairs in _get_chunks():
        input_pairs = copy.deepcopy(pairs)
        method.learn(Chunk(input_pairs))
        for buffer, original in zip(input_pairs.buffers, pairs.buffers, strict=True):
            _require(
                np.array_equal(buffer, original), "the method modified the chunk, which other runs share"
            )
            buffer[...] = 0
    expected = _fit_chunks(create_method(), _get_chunks())
    _require_equal_codes(method, expected, "the method retained a reference to a chunk's array; copy it")


def check_query_independence(create_method: MethodFactory) -> None:
    """A row's code does not depend on the other rows of its batch."""
    method = _fit_chunks(create_method(), _get_chunks())
    for modality in MODALITIES:
        features = to_dense(getattr(_get_multilabel_dataset().queries, modality))
        for encode in (method.encode, method.encode_items):
            _require(
                np.array_equal(encode(features[7], modality), encode(features, modality)[7:8]),
                f"the code of one {modality} row depends on its batch; centre by the training mean",
            )


def check_retrieval_above_chance(create_method: MethodFactory) -> None:
    """On separable data, mAP exceeds that of a random ranking."""
    train = _get_separable_dataset().train
    method = _fit_chunks(create_method(bits=32), _split_pairs(train, 200))
    _require_retrieval(
        method, train.labels, "check that query and database codes use the same sign convention"
    )


def check_degenerate_chunks(create_method: MethodFactory) -> None:
    """Single-row chunks, a constant feature and a class without rows give finite results."""
    pairs = copy.deepcopy(_get_multilabel_dataset().train)
    pairs.image[:, 0] = 7
    pairs.labels[:100, -1] = 0
    for boundaries in ((0, 1), (0, 1, 2, 52, 53), (0, 50, 52, 142)):
        chunks = [pairs.take(slice(start, stop)) for start, stop in pairwise(boundaries)]
        _require_finite_values(_fit_chunks(create_method(), chunks))


def check_large_collinear_features(create_method: MethodFactory) -> None:
    """Duplicated features with a large scale and mean give finite results."""

    def transform_image(pairs: Pairs) -> Pairs:
        return dataclasses.replace(pairs, image=np.tile(pairs.image, 2).astype(np.float64) * 1e7 + 1e9)

    method = _fit_chunks(create_method(), map(transform_image, _get_chunks()))
    _require_finite_values(method, transform_image(_get_multilabel_dataset().queries))


def check_unlabelled_rows(create_method: MethodFactory) -> None:
    """Training succeeds if the first chunk, a later chunk and every fifth row have no labels."""
    dataset, method = _get_separable_dataset(), create_method(bits=32)
    train = copy.deepcopy(dataset.train)
    for unlabelled_rows in (slice(60), slice(360, 420), slice(None, None, 5)):
        train.labels[unlabelled_rows] = 0
    for round_count, pairs in enumerate(_split_pairs(train, _CHUNK_SIZE), 1):
        _fit_chunks(method, [pairs])
        if round_count in (1, 2, 7):
            _require_finite_values(method, dataset.queries)
            codes = method.database_codes("image")
            _require_packed_codes(codes, round_count * _CHUNK_SIZE, 32, "_database_codes")
    _require_retrieval(method, train.labels, "the method does not recover from chunks without labels")


def check_new_classes(create_method: MethodFactory) -> None:
    """The method learns two classes that first appear in the second round."""
    dataset, method = _get_separable_dataset(), create_method(bits=32)
    train, class_ids = dataset.train, dataset.train.labels.argmax(axis=1)
    chunk_rows = np.flatnonzero(class_ids < 2), np.flatnonzero(class_ids >= 2)
    for rows in chunk_rows:
        method.partial_fit(train.image[rows], train.text[rows], class_ids[rows])
    _require_finite_values(method, dataset.queries)
    labels = train.labels[np.concatenate(chunk_rows)]
    _require_retrieval(method, labels, "classes that are absent from the first chunk are not learned")


def check_save_and_load(create_method: MethodFactory) -> None:
    """A loaded copy has the same codes as the original, also after further training."""
    chunks = _get_chunks()
    for is_solved in (False, True):
        method = _fit_chunks(create_method(), chunks[:2])
        if is_solved:
            method.hash_functions()
        with tempfile.TemporaryDirectory() as directory:
            save_method(method, Path(directory, "method.h5"))
            loaded = load_method(Path(directory, "method.h5"), type(method))
        message = "a loaded copy gives different codes; store all state in instance attributes"
        _require_equal_codes(loaded, method, message)
        _require_equal_codes(_fit_chunks(loaded, chunks[2:]), _fit_chunks(method, chunks[2:]), message)


def check_fit_resets_state(create_method: MethodFactory) -> None:
    """`fit` gives the same codes whether or not the method was trained before."""
    first, second = _get_chunks()[:2]
    refitted = _fit_chunks(create_method(), [first]).fit(second.image, second.text, second.labels)
    message = "state persists across fit(); create it in _start, not in the class or the module"
    _require_equal_codes(refitted, _fit_chunks(create_method(), [second]), message)


def check_code_refresh_declaration(create_method: MethodFactory) -> None:
    """`refreshes_codes` agrees with whether later rounds change earlier rows' codes."""
    method = create_method(bits=32)
    declared = method.refreshes_codes
    # An inherited True, such as BatchMethod's, only permits a subclass to refresh its codes.
    if declared is None or (declared and "refreshes_codes" not in vars(type(method))):
        return
    codes_by_round = [
        np.hstack([_fit_chunks(method, [pairs]).database_codes("image"), method.database_codes("text")])
        for pairs in _get_chunks()
    ]
    changed_count = sum((new[: len(old)] != old).any(axis=1).sum() for old, new in pairwise(codes_by_round))
    _require(
        bool(changed_count) == declared,
        f"refreshes_codes is {declared}, but {changed_count} database codes of earlier rows changed in "
        f"{len(codes_by_round)} rounds; set it to {not declared}",
    )


def check_incomplete_rows(create_method: MethodFactory) -> None:
    """A method that sets `accepts_incomplete_rows` trains on such rows, and ignores their placeholders."""
    if not create_method().accepts_incomplete_rows:
        return
    dataset = _get_separable_dataset()
    for period in (2, 5):  # With period 2, no pair is complete.
        positions = np.arange(len(dataset.train)) % period
        has_image, has_text = positions != 0, positions != 1
        results = []
        for placeholder in (0, 100):
            train, method = _to_dense_pairs(dataset.train), create_method(bits=32)
            train.image[~has_image] = train.text[~has_text] = placeholder
            for pairs in _split_pairs(
                dataclasses.replace(train, has_image=has_image, has_text=has_text), 200
            ):
                method.learn(Chunk(pairs))
            _require_finite_values(method, dataset.queries)
            codes = _compute_all_codes(method, dataset.queries)
            for modality, mask in zip(MODALITIES, (has_image, has_text), strict=True):
                _require_packed_codes(codes[f"{modality} database"], len(train), 32, "_database_codes")
                codes[f"{modality} database"] = codes[f"{modality} database"][mask]
            results.append(codes.values())
        _require(
            all(map(np.array_equal, *results, strict=True)),
            "the codes depend on the placeholder features of missing modalities; select rows by chunk.masks",
        )
    _require_retrieval(method, train.labels * has_image[:, None], "incomplete rows degrade the model")


CHECKS: list[Callable[[MethodFactory], None]] = [
    check_metadata,
    check_code_format,
    check_seed_reproducibility,
    check_encoding_has_no_side_effects,
    check_sparse_dense_equivalence,
    check_mixed_storage_formats,
    check_input_isolation,
    check_query_independence,
    check_retrieval_above_chance,
    check_degenerate_chunks,
    check_large_collinear_features,
    check_unlabelled_rows,
    check_new_classes,
    check_save_and_load,
    check_fit_resets_state,
    check_code_refresh_declaration,
    check_incomplete_rows,
]


@cache
def _get_multilabel_dataset() -> Dataset:
    """Return generated data with several labels per row and sparse text."""
    return generate_dataset(DatasetShape(240, 40, 12, 60, 5, _CHUNK_SIZE, labels_per_row=1.8, tags_per_row=3))


@cache
def _get_separable_dataset() -> Dataset:
    """Return generated data with one label per row, which is predictable from the dense text."""
    return generate_dataset(DatasetShape(600, 100, 12, 16, 4, 200, labels_per_row=1, tags_per_row=None))


def _get_chunks() -> list[Pairs]:
    return _split_pairs(_get_multilabel_dataset().train, _CHUNK_SIZE)


def _split_pairs(pairs: Pairs, chunk_size: int) -> list[Pairs]:
    return [pairs.take(block) for block in iter_row_blocks(len(pairs), chunk_size)]


def _to_dense_pairs(pairs: Pairs) -> Pairs:
    image, text = (to_dense(rows).astype(np.float64) for rows in (pairs.image, pairs.text))
    return Pairs(image, text, pairs.labels.copy())


def _fit_chunks(method: Method, chunks: Iterable[Pairs]) -> Method:
    """Train on copies of `chunks`, so that a method that modifies its input cannot affect later checks."""
    for pairs in map(copy.deepcopy, chunks):
        method.partial_fit(pairs.image, pairs.text, pairs.labels)
    return method


def _compute_all_codes(method: Method, queries: Pairs | None = None) -> dict[str, np.ndarray]:
    queries = copy.deepcopy(queries or _get_multilabel_dataset().queries)
    codes = {}
    for modality in MODALITIES:
        codes[f"{modality} queries"] = method.encode(getattr(queries, modality), modality)
        codes[f"{modality} database"] = method.database_codes(modality)
    return codes


def _get_global_random_state() -> str:
    return repr(np.random.get_state())  # noqa: NPY002


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ContractViolationError(message)


def _require_equal_codes(first: Method, second: Method, message: str) -> None:
    first_codes, second_codes = _compute_all_codes(first), _compute_all_codes(second)
    _require(all(map(np.array_equal, first_codes.values(), second_codes.values(), strict=True)), message)


def _require_packed_codes(codes: np.ndarray, row_count: int, bits: int, source: str) -> None:
    shape = row_count, (bits + 7) // 8
    _require(
        isinstance(codes, np.ndarray) and codes.dtype == np.uint8 and codes.shape == shape,
        f"at {bits} bits, {source} must give packed uint8 codes of shape {shape}, "
        f"but gave {np.asarray(codes).dtype} of shape {np.shape(codes)}",
    )
    padding_bits = np.unpackbits(codes, axis=1)[:, bits:]
    _require(not padding_bits.any(), f"{source} sets bits after the first {bits}; use np.packbits(axis=1)")


def _require_finite_values(method: Method, queries: Pairs | None = None) -> None:
    queries = queries or _get_multilabel_dataset().queries
    for modality, function in zip(MODALITIES, method.hash_functions(), strict=True):
        values = function(method.as_declared(getattr(queries, modality)))
        _require(np.isfinite(values).all(), f"the {modality} hash function returns NaN or infinite values")
    _require(np.isfinite(method.objective_).all(), "objective_ contains NaN or infinite values")


def _require_retrieval(method: Method, database_labels: np.ndarray, hint: str) -> None:
    """Require above-chance text→image mAP on the labelled rows of the separable dataset."""
    queries, is_labelled = _get_separable_dataset().queries, database_labels.any(axis=1)
    codes = method.encode(queries.text, "text"), method.database_codes("image")[is_labelled]
    labels = queries.labels, database_labels[is_labelled]
    score, chance_score = (
        evaluate(query_codes, database_codes, *labels, "map@100", "expected", packed=True)["map@100"]
        for query_codes, database_codes in (codes, map(np.zeros_like, codes))
    )
    _require(
        score > chance_score + _MIN_GAIN_OVER_CHANCE,
        f"text→image mAP@100 is {score:.2f} on separable data, where chance is {chance_score:.2f}; {hint}",
    )
