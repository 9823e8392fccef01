"""Token ids, which of them are the question, and how they are batched."""
