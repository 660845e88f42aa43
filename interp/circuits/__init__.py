"""How a model answers: circuits, attribution and interventions."""
