"""Binary bag-of-words features: one indicator per vocabulary word."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np

from oscmfh.data.features import MAX_FEATURE_COUNT
from oscmfh.encoders.constants import BAG_OF_WORDS
from oscmfh.utils.errors import InputError

# The size of the paper's vocabulary for MSCOCO.
DEFAULT_VOCABULARY_SIZE = 2_000


class BagOfWords:
    """An encoder with one column per word of `vocabulary`. `tokenize` splits a text into words."""

    def __init__(self, vocabulary: list[str], tokenize: Callable[[str], list[str]]) -> None:
        self.vocabulary, self._tokenize = vocabulary, tokenize
        self._columns = {word: column for column, word in enumerate(vocabulary)}

    @classmethod
    def fit(cls, texts: Iterable[str], vocabulary_size: int) -> Self:
        """Select the `vocabulary_size` words of highest document frequency, breaking ties alphabetically."""
        counts = Counter(word for text in texts for word in set(tokenize_words(text)))
        if not counts:
            raise InputError("the texts contain no words; fill in the `text` column")
        return cls(sorted(counts, key=lambda word: (-counts[word], word))[:vocabulary_size], tokenize_words)

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return a binary uint8 matrix with one row per text."""
        indicators = np.zeros((len(texts), len(self.vocabulary)), np.uint8)
        for row, text in zip(indicators, texts, strict=True):
            row[[self._columns[word] for word in self._tokenize(text) if word in self._columns]] = 1
        return indicators


def tokenize_words(text: str) -> list[str]:
    """Return the lower-case runs of letters, digits and combining marks in `text`.

    >>> tokenize_words("A man's Café, 2 dogs; हिन्दी.")
    ['a', 'man', 's', 'café', '2', 'dogs', 'हिन्दी']
    """
    normalized = unicodedata.normalize("NFKC", text).lower()
    return re.sub(r"[\W_]", _replace_separator, normalized).split()


def is_bag_of_words(model: str) -> bool:
    """Return whether the model name is `bow` or `bow:N`."""
    return model.partition(":")[0].lower() == BAG_OF_WORDS


def parse_vocabulary_size(model: str) -> int | None:
    """Return the N of `bow:N`, or None for `bow`."""
    _, colon, size = model.partition(":")
    if not colon:
        return None
    if not (size.isdecimal() and 1 <= int(size) <= MAX_FEATURE_COUNT):
        raise InputError(f"{model}: expected bow:N with N between 1 and {MAX_FEATURE_COUNT}, as in bow:1000")
    return int(size)


def _replace_separator(match: re.Match[str]) -> str:
    return match[0] if unicodedata.category(match[0]).startswith("M") else " "
