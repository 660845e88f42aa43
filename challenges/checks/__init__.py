"""Checks for the exercises. Each works out the truth from the model in hand."""
