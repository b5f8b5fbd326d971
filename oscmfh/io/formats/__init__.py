"""File formats: from bytes to named arrays."""
