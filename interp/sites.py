"""A place in a model's run where an activation can be read or replaced."""

import re
from enum import StrEnum
from typing import NamedTuple


class Site(NamedTuple):
    """One hook point of a model. Its text is the hook's name in TransformerLens.

    >>> site = Site.parse("blocks.1.attn.hook_z")
    >>> site, site.short_name, str(site)
    (Site(layer=1, name='attn.hook_z'), 'z', 'blocks.1.attn.hook_z')

    Attributes:
        layer: The block that it is in, or None for a hook outside the blocks.
        name: The rest of the hook's name.
    """

    layer: int | None
    name: str

    @classmethod
    def parse(cls, hook: str) -> "Site":
        """The site of a hook's full name."""
        if match := re.fullmatch(r"blocks\.(\d+)\.(.+)", hook):
            return cls(int(match[1]), match[2])
        return cls(None, hook)

    @property
    def short_name(self) -> str:
        """What follows `hook_`. It stands for this hook in every layer."""
        return self.name.rpartition("hook_")[2]

    def is_named(self, text: str) -> bool:
        """Whether `text` is this site's full name, or an ending of it such as `z`."""
        return f".{self}".endswith((f".{text}", f".hook_{text}"))

    def __str__(self) -> str:
        return str(self.name) if self.layer is None else f"blocks.{self.layer}.{self.name}"


class HookName(StrEnum):
    """Base of each family's list of hooks, so that no tool spells a hook's name itself."""

    def at(self, layer: int | None) -> Site:
        """This hook in one layer."""
        return Site(layer, self)
