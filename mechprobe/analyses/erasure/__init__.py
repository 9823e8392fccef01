"""The erasure test: does the answer suffer when the label is erased?"""
