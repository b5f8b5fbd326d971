"""Escaping that prevents user text from being interpreted as markup, a formula or a terminal command."""

import re
import unicodedata

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After a line break LaTeX would parse these as arguments of the break.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "→": r"$\rightarrow$",
    "−": "$-$",
    "×": r"$\times$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "ʳ": r"\textsuperscript{r}",
    "ˢ": r"\textsuperscript{s}",
}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"


def replace_control_characters(text: str) -> str:
    """Replace each line break and terminal control character with a space."""
    return _CONTROL.sub(" ", text)


def escape_csv(text: str) -> str:
    """Escape `text` for one cell of a CSV file.

    Every line break becomes a line feed, the only one that CSV writers always quote. A cell that a
    spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    cell = "\n".join(map(replace_control_characters, re.split(r"\r\n?|\n", text)))
    return f"'{cell}" if re.match(r"\s*[=+\-@]", cell) else cell


def slugify(text: str) -> str:
    """Reduce `text` to ASCII letters, digits and hyphens, for a file name or a LaTeX label."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", replace_control_characters(text))


def escape_latex(text: str) -> str:
    # pdfLaTeX supports only precomposed accents.
    return "".join(
        map(_escape_latex_character, unicodedata.normalize("NFC", replace_control_characters(text)))
    )


def _escape_latex_character(character: str) -> str:
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{name.title() if character.isupper() else name}$"
    return _LATEX.get(character, character)
