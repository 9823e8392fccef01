"""From a task to token ids, and from positions and answers to tokens."""
