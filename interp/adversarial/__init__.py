"""Where a model breaks: search, shrinking, explanation, exhaustive verification and hardening."""
