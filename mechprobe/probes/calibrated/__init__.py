"""The `calibrated` protocol: a linear probe, tuned and scored by nested cross-validation.

Its stages, in order: `folds` splits the examples, `standardise` scales the features, `ridge` and
`sparse` fit candidate regressions, and `readout` turns the best into a distribution. `fitting` runs
those stages, and `inference` gives the bits their interval and p-value.
"""
