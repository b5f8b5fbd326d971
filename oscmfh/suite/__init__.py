"""`oscmfh tables`: all the tables and figures of the project, on the datasets that are available."""
