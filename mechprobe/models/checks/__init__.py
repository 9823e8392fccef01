"""Whether a model can be run correctly: against Hugging Face, and in half precision."""
