"""Why a converted model differs from the user's: a search among the fields most easily missed."""

from collections.abc import Callable, Iterator, Sequence

from interp.errors import InterpError, UnsupportedError
from interp.models.precision import largest
from interp.models.transformer.architecture import Fields
from interp.models.transformer.family import TransformerFamily
from interp.models.transformer.own_forward import Example, agrees, gaps

Rebuild = Callable[[Fields], TransformerFamily]
"""Makes the converted model again, with these fields changed."""

MOST_CHANGES = 4
MOST_WEIGHTS = 20_000_000
"""A larger model is too slow to rebuild dozens of times."""
SEARCH_LENGTH = 128
"""The search runs on inputs of about this length. What it finds is checked on all of them."""
LEAST_GAIN = 0.999
"""A change is kept only if it leaves less than this share of the gap."""

OTHER_CAUSES = """Likely causes:
- A layout that has the right shape and the wrong order: a square matrix that needs transposing, \
or '(qkv head d_head)' for '(head qkv d_head)'.
- Two names that are swapped, or a buffer, such as a table of positions, that is not mapped.
- A config field: n_heads, act_fn, attention_dir, attn_scale, eps, normalization_type, or those of \
rotary positions.
- A factor in your forward function, such as embeddings times √d_model. Multiply it into a state \
dict, and pass that with forward=.
- A step that a HookedTransformer cannot take: a norm after each addition to the residual stream \
(post-norm), a mask for padding, or a mean over positions.
- Rounding, if the difference is tiny and attention is very sharp. Try module.double()."""


def disagreement(
    family: TransformerFamily, examples: Sequence[Example], rebuild: Rebuild
) -> UnsupportedError:
    """The refusal of a model that differs, with the fields that would make it agree, if any do."""
    worst = max(examples, key=lambda example: largest(gaps(family, example)))
    finding = (
        f"The converted model differs from your forward function by up to "
        f"{largest(gaps(family, worst)):.2g} on inputs of {worst.toks.shape[1]} tokens, where "
        f"your logits reach {largest(worst.logits):.2g}."
    )
    if changes := _fields_that_agree(family, examples, rebuild):
        keywords = ", ".join(f"{name}={value!r}" for name, value in changes.items())
        return UnsupportedError(f"{finding} It agrees if you pass {keywords}.")
    return UnsupportedError(f"{finding} {OTHER_CAUSES}")


def _fields_that_agree(
    family: TransformerFamily, examples: Sequence[Example], rebuild: Rebuild
) -> Fields:
    """Keep making the change that narrows the gap most, until the models agree or none helps."""
    if sum(weight.numel() for weight in family.model.parameters()) > MOST_WEIGHTS:
        return {}
    guide = min(examples, key=lambda example: abs(example.toks.shape[1] - SEARCH_LENGTH))
    changes: Fields = {}
    for _ in range(MOST_CHANGES):
        trials = [changes | change for change in _likely_changes(family)]
        trial_gaps = [_mean_gap(rebuild, trial, guide) for trial in trials]
        if not min(trial_gaps) < LEAST_GAIN * float(gaps(family, guide).mean()):
            break
        changes = trials[trial_gaps.index(min(trial_gaps))]
        family = rebuild(changes)
        if agrees(family, examples):
            return changes
    return {}


def _mean_gap(rebuild: Rebuild, changes: Fields, example: Example) -> float:
    try:
        return float(gaps(rebuild(changes), example).mean())
    except InterpError:  # The weights rule these fields out, as a norm's bias rules out RMSNorm.
        return float("inf")


def _likely_changes(family: TransformerFamily) -> Iterator[Fields]:
    cfg = family.model.cfg
    choices: dict[str, Sequence[object]] = {
        "attention_dir": ("causal", "bidirectional"),
        "use_attn_scale": (True, False),
        "attn_scale": (cfg.d_model**0.5, float(cfg.d_head)),
        "normalization_type": ("LN", "RMS", "LNPre", "RMSPre", None),
    }
    if cfg.normalization_type is not None:
        choices["eps"] = (1e-5, 1e-6, 2.0**-23, 1e-8, 1e-12)  # The third is nn.RMSNorm's.
    if not cfg.attn_only:
        choices["act_fn"] = ("relu", "gelu", "gelu_new", "silu")
        choices["parallel_attn_mlp"] = (False, True)
    if cfg.positional_embedding_type == "rotary":
        choices["rotary_adjacent_pairs"] = (False, True)
        choices["rotary_base"] = (10_000, 100_000, 500_000, 1_000_000)
    elif cfg.d_head % 2 == 0:  # Coordinates turn in pairs.
        yield {"positional_embedding_type": "rotary"}
        yield {"positional_embedding_type": "rotary", "rotary_adjacent_pairs": True}
    for name, values in choices.items():
        for value in values:
            yield {name: value}
