"""What is represented: tools that read variables out of a model's activations."""
