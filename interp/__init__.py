"""Exact circuits, patching and adversarial search for small algorithmic models.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that
`interp --help` does not wait for PyTorch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
