"""`view_neuron`: all that the other tools can say about one neuron, in one place."""

from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.circuits.frozen import parse_neuron
from interp.circuits.paths import DIRECT
from interp.circuits.scales import measure_scales
from interp.features.readings import (
    Variable,
    VariableChoice,
    activations_at,
    given_or_drawn,
    places_in,
    read_variable,
)
from interp.models.family import Model, TaskChoice
from interp.models.requests import Positions
from interp.models.transformer.config_fields import Piece
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded
from interp.models.transformer.norms import normalise_with_scale
from interp.models.transformer.pieces import THROUGH_HEADS, checked_fold
from interp.models.transformer.sites import Hook
from interp.nodes import Node
from interp.patching.activations import ablate
from interp.patching.effects import Effects
from interp.results import Curves, Figure, Labelled, Result
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs

STRONGEST = 10
BINS = 20
"""A quantity is cut into this many, with equal numbers of samples."""
SPREAD = (0.1, 0.9)
OWN_COLUMNS = ("input", "activation", "low", "high", "curve")


@dataclass(frozen=True, repr=False, eq=False)
class NeuronView(Result):
    """One neuron: what it reads and writes, when it fires, and what is lost without it.

    >>> import interp
    >>> view = view_neuron(interp.load_model("modular-addition"), "mlp0.0", "a")
    >>> view.reads.axes["path"], view.writes.values.shape
    (['direct', '0.0', '0.1', '0.2', '0.3'], torch.Size([113]))

    Attributes:
        name: Its label.
        reads: `[path, token]`: what a token adds to its input (or its gate's), directly or if a
            head attends to it. Norm scales are at their means.
        writes: What an activation of 1 adds directly to each logit, at the mean final scale.
        by_variable: Its mean activation for each value, with the 10th and 90th percentiles.
        strongest: The inputs and positions at which its activation is largest in size.
        ablated: The change in the default metric of `ablate`, with the neuron at its mean for each
            position.
        zeroed: The same with it at 0, which also removes what it does for every input alike.
    """

    name: str
    reads: Labelled
    writes: Labelled
    by_variable: Curves
    strongest: pd.DataFrame
    ablated: Effects
    zeroed: Effects

    def plot(self) -> Figure:
        """What it reads, what it writes, and its activation against the variable."""
        return self._figure()

    def summary(self) -> str:
        return (
            f"Neuron {self.name}. {self.ablated.title}: {float(self.ablated.values):+.3g}, from "
            f"{self.ablated.baseline:.3g}. With it at 0: {float(self.zeroed.values):+.3g}. "
            "Its strongest inputs:"
        )

    def to_frame(self) -> pd.DataFrame:
        return self.strongest.copy()

    def measures(self) -> dict[str, float]:
        return {"change when ablated": float(self.ablated.values)}


def view_neuron(
    model: Model,
    neuron: str,
    variable: VariableChoice = "token",
    *,
    toks: Inputs | None = None,
    position: Positions | None = None,
    size: int = 1000,
    seed: int = 0,
    task: TaskChoice = None,
) -> NeuronView:
    """See what one neuron does. `dla_by_component(by="neuron")` says which are worth a look.

    >>> import interp
    >>> view = view_neuron(interp.load_model("modular-addition"), "mlp0.0", "sum")
    >>> list(view.strongest)
    ['input', 'position', 'sum', 'activation']

    Args:
        model: A Transformer with MLPs.
        neuron: Such as "mlp0.17".
        variable: What to compare its activation with: a name, or a function of token ids.
        toks: The inputs. Default: samples of the task.
        position: Where it is read, and its ablation measured. Default: where the task asks.
        size: How many inputs to draw.
        seed: The same seed draws the same inputs.
        task: Names the tokens, and gives the inputs and variables. Default: the model's own.

    Returns:
        Its weights in terms of tokens, its activations, and the effect of ablating it.
    """
    family = TransformerFamily.of(model, task)
    batch = given_or_drawn(family, toks, size, seed)
    pieces = (Piece.EMBEDDING, *THROUGH_HEADS, Piece.MLP, Piece.UNEMBEDDING)
    folded = checked_fold(family, "A neuron's view", pieces, batch.length)
    node = parse_neuron(folded, neuron)
    places = places_in(family, batch, position).places
    compared = read_variable(family, variable, batch)
    if compared.name in OWN_COLUMNS:
        compared = compared._replace(name=f"your {compared.name}")

    activation, scale = _activation_and_scale(family, folded, node, batch, places)
    reads, writes = _in_tokens(family, folded, node, batch, scale)
    remove = partial(
        ablate,
        model,
        {"input_ids": batch.toks, "attention_mask": batch.real},
        Hook.NEURONS.at(None).short_name,
        by=(),
        at={"neuron": neuron},
        position=position,
        task=family.task,
    )
    ablated = remove(method="mean", reference=batch.toks if len(batch) == 1 else None)
    by_variable = _by_variable(compared.name, compared.values[places], activation)
    strongest = _strongest(family, batch, places, compared, activation)
    return NeuronView(neuron, reads, writes, by_variable, strongest, ablated, remove(method="zero"))


def _activation_and_scale(
    family: TransformerFamily,
    folded: Folded,
    node: Node,
    batch: Batch,
    places: Bool[Tensor, "batch pos"],
) -> tuple[Float[Tensor, " place"], float]:
    """Its output at each place, and the mean scale of the norm that it reads through."""
    layer = folded.layers[node.layer]
    hooks = (Hook.NEURONS, Hook.RESID_PRE, Hook.ATTN_OUT)
    sites = {hook.at(node.layer): ("position", "channel") for hook in hooks}
    found = activations_at(family, batch, sites, places)
    neurons, before, from_heads = (found[site] for site in sites)
    assert layer.mlp is not None
    if layer.mlp.inner.norm is None:
        return neurons[:, node.index], 1.0
    stream = before if layer.parallel else before + from_heads
    _, scales = normalise_with_scale(layer.mlp.inner.norm, stream)
    return neurons[:, node.index], float(scales.mean())


def _in_tokens(
    family: TransformerFamily, folded: Folded, node: Node, batch: Batch, own_scale: float
) -> tuple[Labelled, Labelled]:
    """Its input weights pulled back to the embeddings, and its output weights unembedded."""
    layer = folded.layers[node.layer]
    assert layer.mlp is not None
    scales = measure_scales(family, folded, batch, "given").mean
    wanted = (layer.mlp.gate or layer.mlp.inner).W[:, node.index] / own_scale
    directions = {DIRECT: wanted}
    for head in folded.heads(below=node.layer if layer.parallel else node.layer + 1):
        pulled = folded.layers[head.layer].pull_back(head.index, wanted)
        directions[str(head)] = pulled / scales[head.layer]
    reads = torch.stack([*directions.values()]) @ folded.W_E.T
    writes = layer.mlp.W_out[node.index] @ folded.unembed.W / scales[-1]
    return (
        Labelled(
            "Input from each token", reads, {"path": [*directions], "token": family.vocabulary()}
        ),
        Labelled("Logits for an activation of 1", writes, {"output": family.outputs()}),
    )


def _by_variable(name: str, values: Tensor, activation: Float[Tensor, " place"]) -> Curves:
    samples = pd.DataFrame({"value": values.double().numpy(), "activation": activation.numpy()})
    if values.is_floating_point() and samples["value"].nunique() > BINS:
        bins = pd.qcut(samples["value"], BINS, duplicates="drop")
        samples["value"] = samples.groupby(bins, observed=True)["value"].transform("mean")
    groups = samples.groupby("value")["activation"]
    low, high = (groups.quantile(share) for share in SPREAD)
    frame = pd.DataFrame({"activation": groups.mean(), "low": low, "high": high, "curve": "mean"})
    frame = frame.rename_axis(name).reset_index()
    return Curves(f"Activation by {name}", frame, x=name, y="activation", series="curve")


def _strongest(
    family: TransformerFamily,
    batch: Batch,
    places: Bool[Tensor, "batch pos"],
    variable: Variable,
    activation: Float[Tensor, " place"],
) -> pd.DataFrame:
    chosen = activation.abs().topk(min(STRONGEST, len(activation))).indices
    rows, positions = places.nonzero()[chosen].T
    values = variable.values[rows, positions].tolist()
    if variable.name == "token":
        values = [family.vocabulary()[token] for token in values]
    return pd.DataFrame(
        {
            "input": [family.show(toks) for toks in batch[rows]],
            "position": positions.tolist(),
            variable.name: values,
            "activation": activation[chosen].tolist(),
        }
    )
