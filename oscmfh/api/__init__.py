"""The functions that connect the experiment stages to the report, for the CLI and for Python callers."""
