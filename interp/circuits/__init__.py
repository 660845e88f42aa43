"""What a Transformer's weights and one run show: OV and QK circuits, attribution and attention."""
