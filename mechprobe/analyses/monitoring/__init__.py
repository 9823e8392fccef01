"""A kept probe as a monitor, which scores every token."""
