"""What a model does, as statements that are tested."""
