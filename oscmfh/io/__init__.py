"""Reading datasets and codes from files."""
