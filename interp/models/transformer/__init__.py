"""Transformers from TransformerLens 3 and 4: their architecture, weights and forward pass."""
