"""Pair models: a state for every ordered pair of vertices, and the layers that update it."""
