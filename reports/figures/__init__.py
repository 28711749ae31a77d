"""Each function draws tables as one figure, and computes no result."""
