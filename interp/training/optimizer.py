"""Muon on the hidden matrices and AdamW on the rest, as one optimizer."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_OUTER = ("embed", "tok", "pos", "head.", "probe")
"""Parts of the names of embeddings and read-outs, under either TransformerLens version."""


def _is_hidden_matrix(name: str, weight: Tensor) -> bool:
    is_bias = name.rsplit(".", 1)[-1].startswith("b_") or name == "start.c"
    return weight.ndim >= 2 and not is_bias and not any(part in name for part in _OUTER)


def _width_first(weight: Tensor) -> Tensor:
    """A view with the model's width first, so that a stack of heads flattens to one matrix."""
    return weight.movedim(max(range(weight.ndim), key=lambda axis: weight.shape[axis]), 0)


class Optimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], weight_decay: float) -> None:
        self.parameters = list(parameters.values())
        self.hidden = [w for name, w in parameters.items() if _is_hidden_matrix(name, w)]
        rest = [w for name, w in parameters.items() if not _is_hidden_matrix(name, w)]
        # Muon takes matrices only, so it steps flat copies, which are then written back.
        self.flat = [_width_first(weight.detach()).flatten(1).clone() for weight in self.hidden]
        muon = [{"params": self.flat}]  # As a group, it may be empty: a model may have no layers.
        self.parts = [
            torch.optim.Muon(muon, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, betas=(0.9, 0.98), weight_decay=0, foreach=True),
        ]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        for weight, flat in zip(self.hidden, self.flat, strict=True):
            flat.grad = None if weight.grad is None else _width_first(weight.grad).flatten(1)
        for part in self.parts:
            part.param_groups[0]["lr"] = rate
            part.step()
        for weight, flat in zip(self.hidden, self.flat, strict=True):
            _width_first(weight).copy_(flat.view_as(_width_first(weight)))
        for weight in self.parameters:
            weight.grad = None

    def tensors(self) -> dict[str, Tensor]:
        """The weights and the optimizer's state: all that a resumed run needs."""
        tensors: dict[str, Tensor] = {f"weight.{i}.": w for i, w in enumerate(self.parameters)}
        for number, part in enumerate(self.parts):
            for index, state in part.state_dict()["state"].items():
                tensors |= {f"{number}.{index}.{key}": value for key, value in state.items()}
        return {name: tensor.detach().cpu() for name, tensor in tensors.items()}

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        states = [part.state_dict() for part in self.parts]
        for name, tensor in tensors.items():
            owner, index, key = name.split(".")
            if owner == "weight":
                self.parameters[int(index)].copy_(tensor)
            else:
                states[int(owner)]["state"].setdefault(int(index), {})[key] = tensor.clone()
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)
        for weight, flat in zip(self.hidden, self.flat, strict=True):
            flat.copy_(_width_first(weight).flatten(1))
