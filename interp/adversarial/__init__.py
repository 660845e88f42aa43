"""Where a model breaks: search, shrinking, explanation, exhaustive verification and hardening."""

import interp.circuits.splits  # noqa: F401  # Registers a split that `explain_failure` can use.
