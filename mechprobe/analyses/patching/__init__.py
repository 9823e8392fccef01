"""Activation patching: does the answer depend on a cell?"""
