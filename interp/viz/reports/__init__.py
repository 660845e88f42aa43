"""One self-contained page about a model.

`page` lays it out, `contents` says what a section is, and `sections` has those that suit any
model. The other modules are each about one family or task, and importing them registers it.
"""

from interp.viz.reports import pair_models, search, transformers  # noqa: F401
