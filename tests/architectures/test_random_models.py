"""Random combinations of config fields, hooks, padding and dtypes: right or refused."""

import random

import pytest
import torch

from interp.models.transformer.versions import HAS_HOOKED_TRANSFORMER
from tests.architectures.configs import BUILDABLE, configured
from tests.architectures.families import FAMILIES, random_bridge
from tests.architectures.hook_loops import TOOLS, Case, works
from tests.architectures.table import prompts

PRECISION = {torch.float64: 2e-5, torch.float32: 2e-4, torch.float16: 0.03, torch.bfloat16: 0.2}


def zero_a_head_in_place(z, hook):
    z[:, :, 1] = 0


def before_the_unembedding(model):
    model.unembed.register_forward_pre_hook(lambda module, args: (args[0].tanh(), *args[1:]))


def at_site(name, hook):
    def attach(model):
        is_there = name in model.hook_dict  # A mixture of experts has no one layer of neurons.
        model.add_hook(name if is_there else "blocks.1.hook_mlp_out", hook)

    return attach


HOOKS = [
    at_site("blocks.0.attn.hook_z", zero_a_head_in_place),
    at_site("blocks.0.attn.hook_v", lambda v, hook: v + 1),
    at_site("blocks.1.attn.hook_k", lambda k, hook: 2 * k),
    at_site("blocks.0.attn.hook_pattern", lambda pattern, hook: pattern.square()),
    at_site("blocks.0.hook_attn_out", lambda x, hook: 0.5 * x),
    at_site("blocks.0.hook_mlp_out", lambda x, hook: x.relu()),
    at_site("blocks.1.mlp.hook_post", lambda x, hook: x.flip(-1)),
    at_site("blocks.1.hook_resid_pre", lambda x, hook: x.mul_(1.5)),
    at_site("blocks.0.hook_resid_post", lambda x, hook: x + 1),
    at_site("hook_embed", lambda x, hook: x - x.mean(1, keepdim=True)),
    at_site("blocks.0.hook_resid_pre", lambda x, hook: None),
    before_the_unembedding,
]


def padded(side):
    def wrap(rows):
        width = max(map(len, rows)) + 1
        ids, mask = torch.full((len(rows), width), 7), torch.zeros(len(rows), width)
        for index, row in enumerate(rows):
            real = slice(len(row)) if side == "right" else slice(-len(row), None)
            ids[index, real], mask[index, real] = torch.tensor(row), 1
        return {"input_ids": ids, "attention_mask": mask.long()}

    return wrap


def draw_config(rng):
    config = {}
    for name in rng.sample(sorted(BUILDABLE), rng.randint(2, 5)):
        config |= BUILDABLE[name]
    # TransformerLens itself cannot run these together.
    if config.get("act_fn") == "solu_ln" and {"gated_mlp", "normalization_type"} & config.keys():
        config["act_fn"] = "gelu"
    if config.get("use_normalization_before_and_after"):
        config["normalization_type"] = "RMS"
    if config.get("positional_embedding_type") == "shortformer" and HAS_HOOKED_TRANSFORMER:
        config.pop("use_split_qkv_input", None)
    if config.get("positional_embedding_type") == "alibi":  # See the test of its cached slopes.
        config.pop("use_attention_sinks", None)
        config.pop("attention_dir", None)
    return config


def check_every_tool(build, dtype, rng):
    model, bare = build(), build()
    hooks = rng.sample(HOOKS, rng.choice((0, 0, 1, 2)))
    for attach in hooks:
        attach(model)
    lengths = rng.choice([(5, 5, 5), (6, 4, 6), (3, 7, 5, 4, 3)])
    clean, corrupt = (prompts(rng.randrange(1000), lengths) for _ in range(2))
    wrap = rng.choice([list, padded("left"), padded("right")])
    case = Case(model, bare, clean, corrupt, wrap, PRECISION[dtype])
    answered = {column for column in TOOLS if works(case, column)}
    assert answered >= {"`patch`, `ablate`", "Patterns, roles", "`verify`"}
    assert not (hooks and "`save_model`" in answered)


@pytest.mark.parametrize("seed", range(40))
def test_config_fields(seed):
    rng = random.Random(seed)
    config, dtype = draw_config(rng), rng.choice([*PRECISION, torch.float32, torch.float64])
    check_every_tool(lambda: configured(config, dtype, seed), dtype, rng)


@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_face_families(family):
    rng = random.Random(family)
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
    dtype = torch.float32 if family == "Mixtral" else dtype  # Its experts have no float64.
    check_every_tool(lambda: random_bridge(family, seed=1, dtype=dtype), dtype, rng)
