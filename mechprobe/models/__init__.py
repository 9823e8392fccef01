"""Loading and running models: the only importer of transformer_lens and transformers.

`loading/` makes a `Model`, and `checks/` refuses one that would give wrong numbers. `hooked/` runs
it on TransformerLens 3.9, and `bridge/` on 4. This file imports nothing, so that `--help` is quick.
"""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
