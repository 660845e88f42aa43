"""The same work done the usual way, on TransformerLens 3."""

import itertools
from collections import Counter

import torch
from transformer_lens import patching


def forward(model, toks, rows=500):
    """The floor for a tool that has no rival: the model run once over the same inputs."""
    for chunk in toks.split(rows):
        model(chunk)


def with_split_inputs(model):
    model.cfg.use_attn_result = model.cfg.use_split_qkv_input = True
    return model


def textbook_attribution(model, toks):
    """Cache everything, and carry each path through d_model."""
    cache = with_split_inputs(model).run_with_cache(toks)[1]
    streams = [cache["blocks.0.hook_resid_pre"]]
    for layer in range(model.cfg.n_layers):
        scale, pattern = cache["scale", layer, "ln1"][:, :, 0], cache["pattern", layer]
        for x, head in itertools.product(list(streams), range(model.cfg.n_heads)):
            streams.append(
                pattern[:, head] @ (x / scale @ model.W_V[layer, head]) @ model.W_O[layer, head]
            )
    return torch.stack([x / cache["ln_final.hook_scale"] @ model.W_U for x in streams])


def label_in_a_loop(toks, none):
    labels = []
    for row in toks.tolist():
        counts = Counter()
        for token in row[1:]:
            counts[token] += 1
            labels.append(next((seen for seen, count in counts.items() if count == 1), none))
    return labels


def last_logit_gap(logits):
    return (logits[:, -1, 1] - logits[:, -1, 2]).mean()


def head_by_position(model, clean, corrupt, metric=last_logit_gap, cells=None):
    cache = model.run_with_cache(clean)[1]
    if cells is None:
        return patching.get_act_patch_attn_head_out_by_pos(model, corrupt, cache, metric)
    setter = patching.layer_pos_head_vector_patch_setter
    return patching.generic_activation_patch(
        model, corrupt, cache, metric, setter, "z", index_df=cells
    )


def edges_one_at_a_time(model, clean, corrupt, edges, metric=last_logit_gap):
    ours, theirs = (with_split_inputs(model).run_with_cache(toks)[1] for toks in (clean, corrupt))
    for writer, reader in (edge.split("->") for edge in edges):
        name = (
            "blocks.0.hook_resid_pre"
            if writer == "embed"
            else f"blocks.{writer[0]}.attn.hook_result"
        )
        at = ... if writer == "embed" else (..., int(writer[2]), slice(None))
        change, site = (
            theirs[name][at] - ours[name][at],
            f"blocks.{model.cfg.n_layers - 1}.hook_resid_post",
        )
        if reader != "logits":
            site = f"blocks.{reader[0]}.hook_{reader[4]}_input"
            change = change[:, :, None] * torch.eye(model.cfg.n_heads)[int(reader[2]), :, None]
        metric(
            model.run_with_hooks(
                clean, fwd_hooks=[(site, lambda x, hook, change=change: x + change)]
            )
        )


def brute_force(model, task, toks):
    return sum((model(x)[:, -1].argmax(-1) != task.label(x)[:, -1]).sum() for x in toks.split(2000))


def every_row(model, toks):
    return model.run_with_hooks(toks, fwd_hooks=[("blocks.0.hook_walks", lambda x, hook: None)])
