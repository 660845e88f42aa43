"""What answers: Transformers, pair models, and the files that hold them."""
