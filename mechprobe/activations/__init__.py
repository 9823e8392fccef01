"""Activations: captured from a model, or opened from a file."""
