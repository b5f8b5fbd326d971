"""One figure: its title, its panels and its files."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from oscmfh.methods.builtin import BUILT_IN
from oscmfh.report.figures.panels import HeatMapPanel, Panel

# In inches. The widths are those of acmart's sigconf, which is slightly narrower than IEEEtran.
COLUMN_WIDTH, PAGE_WIDTH = 3.33, 7.0
_MAX_SINGLE_COLUMN_ROWS = 4


@dataclass(frozen=True)
class Plot:
    """One figure. `name` is the file name stem. `title` and `caption` are not drawn in the image."""

    name: str
    title: str
    caption: str
    panels: Sequence[Panel]

    @property
    def width(self) -> float:
        """The width in inches: one text column, unless the figure would then be too tall."""
        is_tall = len(self.panels) > self._panels_per_column_width * _MAX_SINGLE_COLUMN_ROWS
        return PAGE_WIDTH if is_tall else COLUMN_WIDTH

    def render_files(self, directory: Path | None = None) -> dict[str, bytes]:
        """Return the PNG and the PDF by file name, reusing those in `directory` if their hash matches."""
        names, content_hash = [f"{self.name}.png", f"{self.name}.pdf"], self._compute_content_hash()
        paths = [directory / name for name in names] if directory else []
        existing = [path.read_bytes() for path in paths if path.is_file()]
        if sum(content_hash.encode() in content for content in existing) == len(names):
            return dict(zip(names, existing, strict=True))
        from oscmfh.report.figures.rendering import render_figure  # matplotlib is slow to import.

        column_count = self._panels_per_column_width * round(self.width / COLUMN_WIDTH)
        contents = render_figure(self.panels, self.width, column_count, content_hash)
        return dict(zip(names, contents, strict=True))

    def _compute_content_hash(self) -> str:
        """Hash the panels and the source code that renders them."""
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
            content = ascii([self.panels, list(BUILT_IN), version("matplotlib")])
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        return hashlib.sha256(b"".join([content.encode(), *sources])).hexdigest()[:24]

    @property
    def _panels_per_column_width(self) -> int:
        return 1 if isinstance(self.panels[0], HeatMapPanel) else min(2, len(self.panels))
