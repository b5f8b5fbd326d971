"""The roles that array names spell in dataset and code files. To recognise a spelling, add a token here."""

import re
from functools import lru_cache
from typing import NamedTuple

CONTENTS = ("image", "text", "labels")
SPLITS = ("train", "query", "database")

_IMAGE, _TEXT = "img|imgs|image|images", "txt|txts|text|texts"
_FEATURES = "|feat|feats|feature|features|fea|emb|embedding|embeddings|deep|doc"
_CODES = "b|hash|code|codes|binary|hashcode|hashcodes"
# A name has a token for its split and one from each group of its content, in any order. "" is a token too.
_CONTENT_TOKENS = {
    "image": (f"i|x|v|im|visual|{_IMAGE}", _FEATURES),
    "text": (f"t|tag|tags|{_TEXT}", _FEATURES),
    "labels": ("l|lab|labs|label|labels|gnd|gt|groundtruth|settxtimgcat", f"|{_IMAGE}|{_TEXT}"),
    "y": ("y",),  # The text in some files, and the labels in others.
    "rows": ("|rows|idx|ind|inds|index|indexes|indices|mask",),
    "ids": ("id|ids", "|image|img|item"),
    "image_codes": (f"i|x|v|im|{_IMAGE}", _CODES),
    "text_codes": (f"t|y|{_TEXT}", _CODES),
    "codes": (_CODES,),
}
_SPLIT_TOKENS = {
    "": "|all",
    "train": "tr|trn|train|training",
    "query": "te|tst|test|testing|q|qu|qry|query|queries",
    "database": "db|dbase|database|re|ret|retrieval|gal|gallery",
    "code_database": "r|d",  # A single letter means the database only in code files.
}
_VIEW_TOKENS = "x|v|data|fea|feat|feats|feature|features|view|views"


class Role(NamedTuple):
    """The use of an array. `split` is empty for an array that has the rows of all splits."""

    split: str
    content: str

    def __str__(self) -> str:
        return f"{self.split}_{self.content}" if self.split else self.content


SEEN_LABELS = Role("seen", "labels")
MODALITY_MASKS = (Role("", "has_image"), Role("", "has_text"))
# These have one row for each row of `labels`, or else of `train_labels`.
TRAINING_ROLES = (SEEN_LABELS, *MODALITY_MASKS)
ROLES = [
    *(Role(split, content) for split in ("", *SPLITS) for content in CONTENTS),
    *(Role(split, "rows") for split in SPLITS),
]


def parse_role(name: str) -> Role | None:
    """Return the role that `name` spells. In `data.train.image`, the longest suffix with a role is used.

    >>> [str(parse_role(name)) for name in ("I_tr", "label_train_img", "BxTest", "s.testIdx", "sampleInds")]
    ['train_image', 'train_labels', 'query_image_codes', 'query_rows', 'None']
    """
    for letters in _list_suffixes(name):
        for split, split_tokens in _SPLIT_TOKENS.items():
            for content, groups in _CONTENT_TOKENS.items():
                needs_split = content == "rows" or letters == "v"
                if _matches_tokens(letters, (split_tokens, *groups)) and (split or not needs_split):
                    return Role(split, content)
    return None


def parse_numbered_role(name: str, names: set[str]) -> Role | None:
    """Return the role of `X{1}` or `X2` among a file's `names`: one of two views, or a view's labels."""
    if not (match := re.fullmatch(r"(.*?)(\{\d\}|(?<!\d)\d)([^\d.]*)", name)):
        return None
    prefix, subscript, suffix = match.groups()
    candidates = (prefix + re.sub(r"\d", str(digit), subscript) + suffix for digit in range(10))
    series = [candidate for candidate in candidates if candidate in names]
    if (role := parse_role(prefix + suffix)) and role.content in ("labels", "y") and len(series) > 1:
        return role
    for letters in _list_suffixes(prefix + suffix) if len(series) == 2 else []:
        for split, split_tokens in _SPLIT_TOKENS.items():
            if _matches_tokens(letters, (split_tokens, _VIEW_TOKENS)):
                return Role(split, CONTENTS[series.index(name)])
    return None


def _list_suffixes(name: str) -> list[str]:
    components = re.sub(r"[\s_*-]", "", name.lower()).split(".")
    return [letters for start in range(len(components)) if (letters := "".join(components[start:])).isalpha()]


@lru_cache(maxsize=1 << 14)
def _matches_tokens(letters: str, groups: tuple[str, ...]) -> bool:
    """Whether `letters` is one token of each group, in any order."""
    return not (letters or groups) or any(
        _matches_tokens(letters[len(token) :], groups[:index] + groups[index + 1 :])
        for index, group in enumerate(groups)
        for token in group.split("|")
        if letters.startswith(token)
    )
