"""Loading and running models: the only importer of transformer_lens and transformers."""
