"""One more token after each of many inputs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from interp.models.extending import Extender, extender_of
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.masks import masks_of


@dataclass(frozen=True)
class SiblingPass(Extender):
    folded: Any

    @property
    def width(self) -> int:
        return self.folded.W_E.shape[1]

    def logits(self, toks: Tensor) -> Tensor:
        from interp.circuits.step import run_steps

        return self.folded.unembed(run_steps(self.folded, toks.to(self.folded.W_E.device))[0])

    def extend(
        self, pasts: Tensor | None, letters: Tensor, remember: bool
    ) -> tuple[Tensor, Tensor | None]:
        folded, keep = self.folded, remember
        if pasts is None:
            pasts = folded.W_E.new_empty(
                len(folded.layers), 2, *folded.layers[0].W_O.shape[:2], 0, 1
            )
        *shape, position, parents = pasts.shape
        letters = letters.to(pasts.device)
        longer = pasts.new_empty(*shape, position + 1, len(letters), parents * keep)
        resid = folded.embed(letters[:, None], position)
        for index, layer in enumerate(folded.layers):
            hidden = folded.hidden(index, letters.new_zeros(1, position + 1))[0, 0, -1]
            resid, own = sibling_step(layer, resid, pasts[index], hidden)
            if keep:
                longer[index, ..., :-1, :, :] = pasts[index, ..., None, :]
                longer[index, ..., -1, :, :] = own
        return folded.unembed(resid).flatten(0, 1), longer.flatten(-2) if keep else None


def sibling_step(*arguments: Any) -> Any:
    from interp.circuits import step

    return step.sibling_step(*arguments)


@extender_of.register(TransformerFamily)
def _extender(family: TransformerFamily, length: int) -> Extender | None:
    from interp.circuits.trust import fast_view

    folded = fast_view(family.model, length)
    if folded is None or any(mask.token is not None for mask in masks_of(family.model)):
        return None
    return SiblingPass(folded)
