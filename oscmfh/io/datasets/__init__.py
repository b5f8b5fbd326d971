"""The paper's four datasets: their registry, their download, and readers for their raw distributions."""
