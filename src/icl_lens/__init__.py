"""icl-lens."""
