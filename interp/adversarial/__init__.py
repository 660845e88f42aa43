"""Where a model breaks: search, shrinking, explanation, exhaustive verification and hardening."""

# These register what `explain_failure` and `overload=` do for a built-in family.
import interp.adversarial.guidance
import interp.circuits.splits  # noqa: F401
