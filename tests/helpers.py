"""Random models, a user's task, and slow calculations that share no code with the package."""

import networkx as nx
import pytest
import torch

import interp
from interp.models.family import family_of
from interp.models.transformer.architecture import Architecture
from interp.models.transformer.building import build_transformer
from interp.models.transformer.masks import attach_masks
from interp.models.transformer.trust import fast_weights
from interp.models.transformer.versions import HAS_HOOKED_TRANSFORMER

needs_hooked_transformer = pytest.mark.skipif(
    not HAS_HOOKED_TRANSFORMER, reason="TransformerLens 4 has no HookedTransformer"
)

MLP = {"d_mlp": 20, "act_fn": "gelu"}
ROTARY = {"positional_embedding_type": "rotary", "rotary_dim": 4}
VARIANTS = {
    "plain": {},
    "one-layer": {"n_layers": 1},
    "deep": {"n_layers": 3},
    "mlp": MLP,
    "folded": {"normalization_type": "LNPre"} | MLP,
    "rms": {"normalization_type": "RMS"} | MLP,
    "no-norm": {"normalization_type": None},
    "bidirectional": {"attention_dir": "bidirectional"} | MLP,
    "classifier": {"d_vocab_out": 3},
    "rotary": ROTARY,
    "masked": {
        "masks": [interp.Mask("no-self-attention", 0), interp.Mask("padding-keys", token=2)]
    },
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)


def random_model(variant="plain", dtype=torch.float64, seed=0, **changes):
    """Every weight is random, the norms' gains and all biases included."""
    shape = {"n_layers": 2, "n_heads": 2, "d_model": 12, "d_head": 4, "n_ctx": 6}
    shape |= {"d_vocab": 7, "d_vocab_out": 7} | VARIANTS[variant] | changes
    masks, generator = shape.pop("masks", ()), torch.Generator().manual_seed(seed)
    architecture = Architecture(**shape)
    weights = {
        name: (0.4 * torch.randn(size, generator=generator) + name.endswith(".w")).to(dtype)
        for name, size in architecture.shapes().items()
    }
    model = build_transformer(architecture, weights)
    attach_masks(model, masks)
    return model


def hooked_transformer(**config):
    """A model made as a user would make one, with features that checkpoints do not record."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    shape = {"n_layers": 2, "n_heads": 2, "d_model": 12, "d_head": 4, "n_ctx": 6, "d_vocab": 7}
    shape |= {"act_fn": "relu", "seed": 0, "initializer_range": 0.4, "device": "cpu"}
    return HookedTransformer(HookedTransformerConfig(**shape | config))


IOI = "When Mary and John went to the store, John gave a drink to"


def load_bridge(name):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device="cpu")


def load_gpt2():
    if not HAS_HOOKED_TRANSFORMER:
        bridge = load_bridge("openai-community/gpt2")
        bridge.enable_compatibility_mode(disable_warnings=True)
        return bridge
    from transformer_lens import HookedTransformer

    return HookedTransformer.from_pretrained("gpt2", device="cpu")


def random_toks(seed=0, batch=3):
    return torch.randint(7, (batch, 6), generator=torch.Generator().manual_seed(seed))


def precision(variant):
    """TransformerLens 4 computes RMSNorm in float32."""
    return 1e-5 if variant == "rms" and not HAS_HOOKED_TRANSFORMER else 1e-9


def assert_close(ours, theirs, relative=1e-9):
    ours, theirs = (torch.as_tensor(x, dtype=torch.float64).detach() for x in (ours, theirs))
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= relative * max(1, theirs.abs().max())


def takes_fast_pass(model):
    return fast_weights(family_of(model), length=8) is not None


def hook_count(model):
    return sum(len(module._forward_hooks) for module in model.modules())


class RunningMax(interp.Task):
    vocab, seq_len = "0123456", 6

    def label(self, toks):
        return toks.cummax(dim=1).values


def slow_first_unique(text):
    return next((c for c in text if c != "?" and text.count(c) == 1), "?")


def slow_answers(question):
    graph = nx.DiGraph(question.edges)
    children = list(graph[question.current])
    graph.remove_node(question.current)
    return {c for c in children if c in graph and nx.has_path(graph, c, question.goal)}


def shuffled_reference(reference, size):
    """The benchmark authors' questions, with the order of their edges no longer a clue."""
    import numpy as np

    data = np.load(reference / f"search_v{size}.npz")
    questions = [interp.Question.from_tokens(row.astype(int)) for row in data["tokens"]]
    toks = torch.cat([q.shuffled(seed).tokens(size) for seed, q in enumerate(questions)])
    return toks, torch.from_numpy(data["random_graph"])
