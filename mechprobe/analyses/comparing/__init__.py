"""One map minus another."""
