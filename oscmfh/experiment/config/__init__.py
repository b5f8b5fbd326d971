"""The config schema and its YAML parser."""
