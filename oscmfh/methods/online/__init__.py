"""Methods that train on one chunk at a time, and do not store the features of previous chunks."""
