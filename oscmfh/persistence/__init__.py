"""The file format of saved methods and indexes, and its migrations."""
