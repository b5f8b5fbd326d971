"""Rendering of a `ResultSet` as tables, figures, CSV files and a README."""
