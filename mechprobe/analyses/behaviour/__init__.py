"""What the model does: its accuracy, its response to steering, and its repair by an adapter."""
