"""What it means: analyses that turn a model into tidy tables. Nothing here draws."""
