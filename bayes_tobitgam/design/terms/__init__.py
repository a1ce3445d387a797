"""One module for each kind of term."""
