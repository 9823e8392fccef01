"""Probing: is the label held in a cell, and is that more than the text gives away?"""
