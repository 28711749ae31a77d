"""The public functions: each joins an analysis's tables to their figures and to a folder."""
