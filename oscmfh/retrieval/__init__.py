"""Packed codes, ranking kernels and metrics."""
