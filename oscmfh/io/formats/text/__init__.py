"""Readers of text files: the shared steps in `reader`, and a subclass each for labels, ids and matrices."""
