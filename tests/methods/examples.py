"""The examples of docs/extending.md, extracted from the page."""

import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs/extending.md"


def get_tutorial_source():
    """Return the source of codewords.py."""
    return re.search(r"```python\n(.*?)```", _PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]


def get_example_source(name):
    """Return codewords.py, followed by the block that defines the class `name`."""
    blocks = re.findall(r"```python\n(.*?)```", _PAGE.read_text(encoding="utf-8"), re.DOTALL)
    return "\n".join(block for block in blocks if block == blocks[0] or f"class {name}(" in block)
