"""The method interface, the registry, shared linear algebra, and one module per method."""
