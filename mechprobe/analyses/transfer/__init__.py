"""Frozen probes, and their test on other data.

`fit` makes the probes, and `frozen` holds them and their file. `matching` pairs their cells and
examples with those of a test, and `scoring` scores them. `transfer` and `matrices` run the test.
"""
