"""One module for each subject. Each section is a generator of `measure.Measurement`."""
