"""Attention knockout: by which route does the answer reach a position?"""
