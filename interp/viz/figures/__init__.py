"""A figure for every result."""
