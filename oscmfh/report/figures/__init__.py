"""Figures: `content` selects the data, `layout` groups it into panels, and `rendering` draws them."""
