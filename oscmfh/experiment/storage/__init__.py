"""The files of an output directory. This package reads and writes, and computes no scores."""
