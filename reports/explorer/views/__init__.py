"""One module for each view: its figures, and the Python that reproduces them."""
