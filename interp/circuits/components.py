"""Direct logit attribution by component: what each layer, head or neuron writes to a logit."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import rearrange, reduce
from jaxtyping import Float
from torch import Tensor

from interp.circuits.scales import read_final_scale
from interp.circuits.terms import (
    BIAS,
    Attribution,
    Gathered,
    checked_runner,
    checked_total,
    gather,
    labelled,
    require_room,
    term_shape,
    unembedding_for,
)
from interp.errors import unknown
from interp.limits import LOGIT_ELEMENTS
from interp.models.family import Model, TaskChoice
from interp.models.requests import Part, Positions, make_request
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded, Layer
from interp.models.transformer.modules import weight_of
from interp.models.transformer.sites import EMBED, FINAL_SCALE, POSITIONS, Hook
from interp.models.transformer.trust import Runner
from interp.models.vocabulary import Tokens
from interp.nodes import Kind, Node
from interp.sites import Site
from interp.tasks.inputs import Inputs

GRAINS = ("layer", "head", "neuron")
WHAT = "Attribution by component"


class Writer(NamedTuple):
    """Some components, which add `activation @ W + b` to the stream.

    Each has an equally wide slice of the activation.
    An activation that is in the stream's own basis has no `W`.
    """

    nodes: list[Node]
    sites: tuple[Site, ...]
    """The activation is the sum of these."""
    W: Float[Tensor, "inner d_model"] | None = None
    b: Float[Tensor, " d_model"] | None = None


def dla_by_component(
    model: Model,
    toks: Inputs,
    *,
    by: str = "head",
    target: Tokens | None = None,
    versus: Tokens | None = None,
    position: Positions | None = None,
    task: TaskChoice = None,
) -> Attribution:
    """See which layers, heads or neurons write an answer, by splitting the logits over them.

    The last stream is the sum of what every component wrote. With the final norm's scale held
    fixed, a component's share of a logit is its output times W_U, over that scale. This is its
    direct effect: what it does by way of later components is counted as theirs.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> dla_by_component(model, "?abac", target="b", versus="a", position=-1).paths
    ['embed', '0.0', '0.1', '0.2', '1.0', '1.1', '1.2', 'bias']

    Args:
        model: A Transformer.
        toks: The inputs, of any lengths.
        by: "layer" for terms such as "attn0" and "mlp0"; "head" for "0.1" and "mlp0"; or "neuron"
            for "0.1" and "mlp0.17".
        target: The logit to split: one token, one for each input, or one for each position.
        versus: A logit to subtract from the target's, given in the same way.
        position: One position, or one for each input. -1 is each input's own last token.
        task: Reads text, and says which positions summaries are over. Default: the model's own.

    Returns:
        A term for each component. "embed" has the token and position embeddings, and "bias" the
        output biases that are in no other term.
    """
    if by not in GRAINS:
        raise unknown("kind of component", by, GRAINS)
    family = TransformerFamily.of(model, task)
    request = make_request(family, family.read(toks), target, versus, position)
    run = checked_runner(family, request.batch, WHAT)
    writers = list(_writers(family, run.folded, by))
    labels = [*(str(node) for writer in writers for node in writer.nodes), BIAS]
    require_room(run.folded, request, len(labels))

    def most_rows(some: Tensor) -> int:
        widest = max(len(labels), family.sizes.width)
        one_input = widest * term_shape(run.folded, request)[1:].numel()
        return max(1, min(family.rows_per_chunk(some), LOGIT_ELEMENTS // one_input))

    parts = (_split(run, writers, part) for part in request.parts(most_rows))
    gathered = gather(run.folded, request, len(labels), parts)
    return labelled(family, request, request.averaged(family.task), "component", labels, gathered)


def _writers(family: TransformerFamily, folded: Folded, by: str) -> Iterator[Writer]:
    embeddings: tuple[Site, ...] = (Hook.RESID_PRE.at(0),)
    if not folded.layers:
        embeddings = (EMBED,) if folded.W_pos is None else (EMBED, POSITIONS)
    yield Writer([Node(Kind.EMBED)], embeddings)
    for layer in folded.layers:
        if by == "layer":
            yield Writer([Node(Kind.ATTENTION, layer.index)], (Hook.ATTN_OUT.at(layer.index),))
        else:
            yield Writer(layer.heads, (Hook.Z.at(layer.index),), layer.stacked_W_O, layer.b_O)
        if layer.has_mlp:
            yield _mlp(family, layer, by)


def _mlp(family: TransformerFamily, layer: Layer, by: str) -> Writer:
    """One that is not a single layer of neurons, such as a mixture of experts, stays whole."""
    if by != "neuron" or layer.mlp is None:
        return Writer([Node(Kind.MLP, layer.index)], (Hook.MLP_OUT.at(layer.index),))
    neurons = [Node(Kind.NEURON, layer.index, index) for index in range(len(layer.mlp.W_out))]
    b_out = weight_of(family.model, f"blocks.{layer.index}.mlp.b_out")  # With nothing folded in.
    return Writer(neurons, (Hook.NEURONS.at(layer.index),), layer.mlp.W_out, b_out)


@torch.no_grad()
def _split(run: Runner, writers: list[Writer], part: Part) -> Gathered:
    """The direction being read is pulled back to each writer, so no output is made in d_model."""
    folded = run.folded
    positions = part.readout.positions
    sites = [site for writer in writers for site in writer.sites]
    logits, activations = run(part.toks, [*sites, FINAL_SCALE] if folded.unembed.norm else sites)
    direction, final_bias = unembedding_for(folded, part.readout, part.toks.shape)

    shares = []
    from_biases = torch.zeros_like(final_bias)
    for writer in writers:
        written = torch.stack([activations[site][:, positions] for site in writer.sites]).sum(0)
        pulled = direction if writer.W is None else direction @ writer.W.T
        products = rearrange(written, "batch pos ... -> batch pos 1 (...)") * pulled
        by_node = "batch pos column (node d) -> node batch pos column"
        shares.append(reduce(products, by_node, "sum", node=len(writer.nodes)))
        if writer.b is not None:
            from_biases += direction @ writer.b

    terms = torch.cat([*shares, from_biases.expand_as(shares[0])])
    terms /= read_final_scale(folded, activations, part.toks.shape)[:, positions]
    terms[-1] += final_bias
    return part, terms, checked_total(run.family, WHAT, terms, logits, part.readout)
