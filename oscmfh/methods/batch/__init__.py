"""Batch methods, which train on all rows at once."""
