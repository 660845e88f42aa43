"""PyTorch's optimizers behind one interface. The default is two of them: Muon and AdamW."""

from collections.abc import Collection, Mapping, Sequence

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from interp.training.recipe import Recipe

MOMENTUM = 0.9
"""That of SGD."""


class Optimizer:
    """Updates all of a run's weights at one rate.

    Args:
        recipe: Names the optimizer, and gives its settings.
        weights: In a fixed order, by which a resumed run knows them. Frozen ones are left out.
        hidden: Those of them that Muon updates, if it is used.
    """

    def __init__(
        self, recipe: Recipe, weights: Sequence[nn.Parameter], hidden: Collection[nn.Parameter]
    ) -> None:
        self.clip = recipe.clip
        for_muon = set(hidden) if recipe.optimizer == "muon" else set()
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.hidden = [weight for weight in self.weights if weight in for_muon]
        rest = [weight for weight in self.weights if weight not in for_muon]
        # Muon takes two axes only, so it steps flat copies, which are then written back.
        self.flat_copies = [_as_matrix(weight.detach()).clone() for weight in self.hidden]
        muon = torch.optim.Muon(
            [{"params": self.flat_copies}],  # A group may be empty, as in a model with no layers.
            weight_decay=recipe.weight_decay,
            adjust_lr_fn="match_rms_adamw",
        )
        self.parts = [muon, _for_the_rest(recipe, rest)]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move the weights by their gradients, and clear those."""
        if self.clip is not None:
            nn.utils.clip_grad_norm_(self.weights, self.clip, foreach=True)
        for weight, flat in zip(self.hidden, self.flat_copies, strict=True):
            flat.grad = None if weight.grad is None else _as_matrix(weight.grad)
        for part in self.parts:
            part.param_groups[0]["lr"] = rate
            part.step()
        for weight, flat in zip(self.hidden, self.flat_copies, strict=True):
            view = _width_first(weight)
            view.copy_(flat.view_as(view))
        for weight in self.weights:
            weight.grad = None

    def tensors(self) -> dict[str, Tensor]:
        """The weights and the optimizer's state: all that a resumed run needs.

        A name is `owner.index.key`, where the owner is "weight" or the number of a part.
        """
        tensors: dict[str, Tensor] = {}
        for index, weight in enumerate(self.weights):
            tensors[f"weight.{index}."] = weight
        for owner, part in enumerate(self.parts):
            for index, state in part.state_dict()["state"].items():
                tensors |= {f"{owner}.{index}.{key}": value for key, value in state.items()}
        return {name: tensor.detach().cpu() for name, tensor in tensors.items()}

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Go back to the moment at which `tensors` gave these."""
        state_dicts = [part.state_dict() for part in self.parts]
        for name, tensor in tensors.items():
            owner, index, key = name.split(".")
            if owner == "weight":
                self.weights[int(index)].copy_(tensor)
            else:
                states_by_weight = state_dicts[int(owner)]["state"]
                states_by_weight.setdefault(int(index), {})[key] = tensor.clone()
        for part, state_dict in zip(self.parts, state_dicts, strict=True):
            part.load_state_dict(state_dict)
        for weight, flat in zip(self.hidden, self.flat_copies, strict=True):
            flat.copy_(_as_matrix(weight))


def _for_the_rest(recipe: Recipe, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    group = [{"params": weights}]
    decay = 0.0 if recipe.optimizer == "muon" else recipe.weight_decay
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(group, momentum=MOMENTUM, weight_decay=decay, foreach=True)
    kind = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
    return kind(group, betas=recipe.betas, weight_decay=decay, foreach=True)


def _width_first(weight: Tensor) -> Tensor:
    """A view that has the longest axis first. That is taken to be the model's width."""
    longest_axis = weight.shape.index(max(weight.shape))
    return weight.movedim(longest_axis, 0)


def _as_matrix(weight: Tensor) -> Float[Tensor, "width rest"]:
    """A stack of matrices, such as one for each head, set side by side."""
    return rearrange(_width_first(weight), "width ... -> width (...)")
