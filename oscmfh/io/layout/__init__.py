"""Layouts: the assignment of the arrays in a file to roles."""
