"""Patching the connections of a Transformer: single edges, paths, and whole circuits."""
