"""Tables: a format-independent model, the modules that build it, and one renderer for each output format."""
