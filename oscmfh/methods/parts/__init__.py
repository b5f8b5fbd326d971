"""Operators that several methods use: precision, blocking and memoisation are handled here."""
