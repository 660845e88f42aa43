"""Attribution by source token: from which position's embedding each part of a logit was moved."""

from dataclasses import replace

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from interp.circuits.frozen import (
    Carried,
    FrozenRun,
    Slopes,
    carried_biases,
    depth_of,
    through_every_mlp,
)
from interp.circuits.steps import Terms
from interp.circuits.terms import (
    BIAS,
    Attribution,
    Gathered,
    checked_runner,
    checked_total,
    gather,
    labelled,
    require_room,
    unembedding_for,
)
from interp.limits import LOGIT_ELEMENTS
from interp.models.family import Model, TaskChoice
from interp.models.precision import flushing_denormals
from interp.models.readout import Readout
from interp.models.requests import Part, Positions, make_request
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded
from interp.models.transformer.trust import Runner
from interp.models.vocabulary import Tokens
from interp.tasks.inputs import Inputs

WHAT = "Attribution by token"


def dla_by_token(
    model: Model,
    toks: Inputs,
    *,
    target: Tokens | None = None,
    versus: Tokens | None = None,
    position: Positions | None = None,
    task: TaskChoice = None,
) -> Attribution:
    """See which tokens an answer is made from, by splitting the logits over the source positions.

    With attention patterns, norm scales and each neuron's ratio of output to input held fixed, the
    model is linear, and a logit is a sum over the positions' embeddings. This shows what was moved,
    and not why it was attended to: a token that only steers attention gets no share. Use `patch`
    to find those.

    >>> import interp
    >>> model = interp.load_model("maximum")
    >>> shares = dla_by_token(model, "12 60 7 33", target="60", position=-1)
    >>> shares.axes["source"], int(shares.values.argmax())
    ([0, 1, 2, 3, 'bias'], 1)

    Args:
        model: A Transformer.
        toks: The inputs, of any lengths.
        target: The logit to split: one token, one for each input, or one for each position.
        versus: A logit to subtract from the target's, given in the same way.
        position: One position, or one for each input. -1 is each input's own last token.
        task: Reads text, and says which positions summaries are over. Default: the model's own.

    Returns:
        A term for each source position, and then "bias" for all that starts from a bias.
    """
    family = TransformerFamily.of(model, task)
    request = make_request(family, family.read(toks), target, versus, position)
    run = checked_runner(family, request.batch, WHAT, through_mlps=True)
    labels: list[int | str] = [*range(request.batch.length), BIAS]
    require_room(run.folded, request, len(labels))

    with flushing_denormals():
        parts = (_split(run, part, len(labels)) for part in request.parts(family.rows_per_chunk))
        gathered = gather(run.folded, request, len(labels), parts)
    result = labelled(family, request, request.averaged(family.task), "source", labels, gathered)
    return replace(result, caveat=caveat_on(run.folded))


def caveat_on(folded: Folded) -> str:
    text = "This is what was moved, and not why it was attended to."
    if any(layer.has_mlp and layer.mlp is None for layer in folded.layers):
        text += " This kind of MLP cannot be gone through, so its output counts where it is made."
    return text


def _split(run: Runner, part: Part, n_terms: int) -> Gathered:
    """One number is followed backwards. For more, it is cheaper to follow each source forwards."""
    frozen = FrozenRun(run, part.toks, through=through_every_mlp(run.folded))
    readout = part.readout
    if readout.picks and readout.position is not None:
        terms, _ = follow_backwards(frozen, readout)
    else:
        terms = _follow_forwards(frozen, readout)
    total = checked_total(run.family, WHAT, terms, frozen.logits, readout)
    past_the_end = terms.new_zeros(n_terms - len(terms), *terms.shape[1:])
    return part, torch.cat([terms[:-1], past_the_end, terms[-1:]]), total


def follow_backwards(frozen: FrozenRun, readout: Readout) -> tuple[Terms, Slopes]:
    """For one logit at one position: each source position's term and the bias, and the slopes."""
    direction, final_bias = unembedding_for(frozen.folded, readout, frozen.shape)
    last = torch.zeros_like(frozen.sources[()])
    last[:, readout.positions] = direction[:, :, 0] / frozen.scales[-1][:, readout.positions]
    slopes = frozen.slopes(last)
    by_source = [
        einsum(stream, slopes.after[depth_of(start)], "batch pos m, batch pos m -> pos batch")
        for start, stream in frozen.sources.items()
    ]
    bias = slopes.from_biases + final_bias.flatten()
    terms = torch.cat([torch.stack(by_source).sum(0), bias[None]])
    return rearrange(terms, "term batch -> term batch 1 1"), slopes


def _follow_forwards(frozen: FrozenRun, readout: Readout) -> Terms:
    direction, final_bias = unembedding_for(frozen.folded, readout, frozen.shape)
    scale = frozen.scales[-1][:, readout.positions]

    def logits_of(carried: Carried, n_copies: int) -> Terms:
        last = carried.stream_before(frozen.final_depth).expand(n_copies, *frozen.shape, -1)
        last = last[:, :, readout.positions] / scale
        return einsum(last, direction, "term b pos m, b pos column m -> term b pos column")

    terms = []
    for alone in _one_position_each(frozen):
        sources = {start: alone * stream for start, stream in frozen.sources.items()}
        terms.append(logits_of(Carried(frozen.steps, sources, with_biases=False), len(alone)))
    return torch.cat([*terms, logits_of(carried_biases(frozen), 1) + final_bias])


def _one_position_each(frozen: FrozenRun) -> tuple[Float[Tensor, "_source 1 pos 1"], ...]:
    """Masks that each keep one position, a few at a time."""
    embeddings = frozen.sources[()]
    masks = rearrange(torch.eye(frozen.shape[1]).to(embeddings), "source pos -> source 1 pos 1")
    one_source = embeddings.numel() + sum(
        x.inner.numel() + embeddings.numel() for x in frozen.steps.values()
    )
    return masks.split(max(1, LOGIT_ELEMENTS // one_source))
