"""Interventions as values, which become hooks for the length of one call."""
