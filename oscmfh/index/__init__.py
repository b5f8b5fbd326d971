"""A persistent search index that trains its hashing model as items are added."""
