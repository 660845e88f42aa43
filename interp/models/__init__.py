"""What answers: the `Family` interface, the built-in families, and the files that hold models.

This is the one generic place that names the families. Importing them registers them.
"""

from interp.models.pair import splits  # noqa: F401
from interp.models.transformer import reruns, siblings  # noqa: F401
