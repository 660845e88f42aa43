"""Graph search, after Saparov et al., "Transformers Struggle to Learn to Search" (2025)."""
