"""Circuits: by which edges does the difference between two prompts reach the answer?"""
