"""The logit lens, and what each component adds directly to the answer."""
