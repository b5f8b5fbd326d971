"""In-memory data: features, labels, datasets, and the streams of chunks that methods train on."""
