"""Interventions: replace part of a run with part of another, and measure what changes."""
