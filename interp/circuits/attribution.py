"""Direct logit attribution by path."""

from collections.abc import Sequence
from dataclasses import replace

from interp.circuits.frozen import nodes_of, through_every_mlp
from interp.circuits.paths import MAX_PATHS, Path, Through, list_paths
from interp.circuits.ranking import OPENINGS_PER_PATH, Weigher, strongest_paths
from interp.circuits.splitting import Splitter, most_columns
from interp.circuits.terms import Attribution, checked_runner, labelled, term_shape
from interp.errors import InputError, TooLargeError, UnsupportedError, require_count
from interp.limits import require_memory
from interp.models.family import Model, TaskChoice
from interp.models.precision import flushing_denormals
from interp.models.requests import Averaged, Positions, Request, is_from_the_end, make_request
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.folded import Folded
from interp.models.transformer.trust import Runner
from interp.models.vocabulary import Tokens
from interp.tasks.batch import Batch
from interp.tasks.inputs import Inputs

WHAT = "Attribution by path"


def dla_by_path(
    model: Model,
    toks: Inputs,
    *,
    target: Tokens | None = None,
    versus: Tokens | None = None,
    position: Positions | None = None,
    subtract_mean: bool | Inputs = False,
    max_length: int | None = None,
    top_k: int | None = None,
    through_mlps: bool | Sequence[str] = False,
    task: TaskChoice = None,
) -> Attribution:
    """See which paths an answer comes from, by splitting the logits exactly over them.

    With this run's attention patterns and norm scales held fixed, a path through heads h₁ … hₙ
    gives A_n … A_1 x W_OV¹ … W_OVⁿ W_U / final scale, where x is its source and each A is a pattern
    over the scale at its keys.

    >>> import interp
    >>> model = interp.load_model("first-unique")
    >>> dla = dla_by_path(model, "?abac", target="b", versus="a", position=-1)
    >>> len(dla.paths), bool((dla.values.sum(0) - dla.total).abs() < 1e-3)
    (17, True)

    Args:
        model: A Transformer.
        toks: The inputs, of any lengths.
        target: The logit to split: one token, one for each input, or one for each position.
        versus: A logit to subtract from the target's, given in the same way.
        position: One position, or one for each input. -1 is each input's own last token.
        subtract_mean: True for the mean over `toks`, or other inputs to take the mean over.
        max_length: Keep only the paths through at most this many heads and MLPs.
        top_k: Keep only this many paths, found best first.
        through_mlps: Whether paths pass through MLPs, in place of starting at them. Each neuron's
            ratio of output to input is then held fixed too, or in a gated MLP, its gate. Neurons
            listed here, such as "mlp0.17", get paths of their own, and "mlp0" is then the others.
        task: Reads text, and says which positions summaries are over. Default: the model's own.

    Returns:
        A term for each path. `bias` holds all that starts from a bias, and with `max_length` or
        `top_k`, `remainder` holds the paths left out.
    """
    family = TransformerFamily.of(model, task)
    request = make_request(family, family.read(toks), target, versus, position)
    reference = _reference(family, request, subtract_mean, position)
    averaged = request.averaged(family.task)

    with flushing_denormals():
        run = checked_runner(family, _every_input(request, reference), WHAT, bool(through_mlps))
        through = _through(run.folded, through_mlps)
        paths = _choose_paths(run, request, reference, averaged, through, max_length, top_k)
        leaves_some_out = top_k is not None or max_length is not None
        splitter = Splitter(run, paths, leaves_some_out, through)
        gathered = splitter.attribute(request, reference)

    result = labelled(family, request, averaged, "path", splitter.labels, gathered)
    if reference is None:
        return result
    return replace(result, title=f"{result.title}, mean subtracted")


def _reference(
    family: TransformerFamily,
    request: Request,
    subtract_mean: bool | Inputs | None,
    position: Positions | None,
) -> Request | None:
    """The inputs that the mean is over: at each position, or each at a position of its own."""
    if subtract_mean is False or subtract_mean is None:
        return None
    length = request.batch.length
    if subtract_mean is True:
        if len(request.batch) == 1:
            raise InputError("One sequence is its own mean. Pass a dataset as subtract_mean.")
        return request
    others = family.read(subtract_mean)
    if position is not None and others.is_ragged and is_from_the_end(position):
        return Request(others, columns=request.columns).at(position)
    if family.is_causal:  # What follows a position changes nothing there.
        others = Batch(others.toks[:, :length], others.lengths.clamp(max=length))
    if others.length != length:
        raise InputError(f"The inputs for the mean have {others.length} tokens, not {length}.")
    return Request(others, columns=request.columns)


def _every_input(request: Request, reference: Request | None) -> Batch:
    if reference is None or reference is request:
        return request.batch
    return Batch.stack([request.batch, reference.batch])


def _through(folded: Folded, choice: bool | Sequence[str]) -> Through:
    if not choice:
        return {}
    if any(layer.has_mlp and layer.mlp is None for layer in folded.layers):
        raise UnsupportedError(
            "Paths cannot pass through this kind of MLP, which is not one layer of neurons. "
            "Without through_mlps, they start at its output."
        )
    if isinstance(choice, Sequence):
        return through_every_mlp(folded, [choice] if isinstance(choice, str) else choice)
    return through_every_mlp(folded)


def _choose_paths(
    run: Runner,
    request: Request,
    reference: Request | None,
    averaged: Averaged,
    through: Through,
    max_length: int | None,
    top_k: int | None,
) -> list[Path]:
    """All of them, or the strongest, once it is known that their terms fit in memory."""
    folded = run.folded
    if top_k is None:
        paths = list_paths(nodes_of(run.family, folded, through=through), max_length, through)
        _require_room(folded, request, through, len(paths), openings=0)
        return paths
    require_count("top_k", top_k)
    if top_k > MAX_PATHS:
        raise TooLargeError(f"top_k={top_k:,} is past the limit of {MAX_PATHS:,}.")
    _require_room(folded, request, through, top_k, openings=OPENINGS_PER_PATH * top_k)
    weigher = Weigher(run.family, folded, request, reference, averaged.places, through)
    return strongest_paths(weigher, top_k, max_length)


def _require_room(
    folded: Folded, request: Request, through: Through, n_paths: int, openings: int
) -> None:
    columns = most_columns(folded, request, through)
    n_terms = n_paths + 2  # With the remainder and the bias.
    result = n_terms * term_shape(folded, request).numel()
    one_input = n_terms * request.batch.length * columns
    directions = (openings + len(folded.layers)) * folded.W_E.shape[1] * columns
    require_memory(
        f"Attribution over {n_terms:,} terms",
        max(result, 3 * one_input, directions) * folded.W_E.itemsize,
        "Shrink it with target=, position=, max_length= or top_k=, or pass fewer sequences.",
        folded.W_E.device,
    )
