"""What is encoded: targets, activations, linear and MLP heads, and their controls."""
