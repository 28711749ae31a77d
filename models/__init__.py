"""What answers: the hooked transformer, its training, shipped weights and adapters."""
