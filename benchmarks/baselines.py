"""The same work done as fast as a skilled user would do it, on TransformerLens 3."""

import contextlib
import functools
import itertools
from collections import Counter

import torch


def forward(model, toks, rows=500):
    """The floor for a tool that has no rival: the model run once over the same inputs."""
    for chunk in toks.split(rows):
        model(chunk)


def cached(model, toks, *endings):
    """Only the activations that are needed, and no logits."""
    wanted = [name for name in model.hook_dict if name.endswith(endings)]
    return model.run_with_cache(toks, names_filter=wanted, return_type=None)[1]


def textbook_attribution(model, toks):
    """Carry each path through d_model, on weights whose norms are already folded."""
    cache = cached(model, toks, "blocks.0.hook_resid_pre", "hook_scale", "hook_pattern")
    streams = [cache["blocks.0.hook_resid_pre"]]
    for layer, block in enumerate(model.blocks):
        scale, pattern = cache["scale", layer, "ln1"], cache["pattern", layer]
        for x in [x / scale for x in streams]:
            for head in range(model.cfg.n_heads):
                streams.append(pattern[:, head] @ (x @ block.attn.W_V[head]) @ block.attn.W_O[head])
    return torch.stack([x @ model.W_U for x in streams]) / cache["ln_final.hook_scale"]


def full_decomposition(model, toks, target, versus, by_neuron, tuned=True):
    """TransformerLens's route to heads and neurons, at the last position and with no logits.

    A plain call makes each one's output in d_model. A tuned one first cuts the cache to that
    position, and passes the direction in.
    """
    wanted = "embed", "hook_z", "hook_post" if by_neuron else "hook_mlp_out", "final.hook_scale"
    cache = cached(model, toks, *wanted)
    direction = model.W_U[:, target] - model.W_U[:, versus]
    options = {"expand_neurons": by_neuron, "apply_ln": True, "pos_slice": -1}
    if not tuned:
        return cache.get_full_resid_decomposition(**options) @ direction
    last = type(cache)({name: x[:, -1:] for name, x in cache.items()}, model)
    return last.get_full_resid_decomposition(**options, project_output_onto=direction)


def label_in_a_loop(toks, none):
    labels = []
    for row in toks.tolist():
        counts = Counter()
        for token in row[1:]:
            counts[token] += 1
            labels.append(next((seen for seen, count in counts.items() if count == 1), none))
    return labels


class _Finished(Exception):
    pass


def _finish(seen):
    def stop(x, hook):
        seen.append(x)
        raise _Finished

    return stop


def last_gap(model, toks, resid, layer, hooks):
    """The last logit difference with these hooks on.

    A plain loop runs the whole model. A tuned one, given the stream `resid`, starts at the hooked
    layer and unembeds the last position alone. A bridge can only do the second.
    """
    if hasattr(model, "original_model"):
        with contextlib.suppress(_Finished):
            model.run_with_hooks(toks, fwd_hooks=[*hooks, ("unembed.hook_in", _finish(seen := []))])
        logits = seen[0][:, -1:] @ model.unembed.W_U[:, :3]
    elif resid is None:
        logits = model.run_with_hooks(toks, fwd_hooks=hooks)
    else:
        depth = {"start_at_layer": layer, "stop_at_layer": model.cfg.n_layers}
        final = model.run_with_hooks(resid, fwd_hooks=hooks, **depth)[:, -1:]
        logits = model.ln_final(final) @ model.W_U[:, :3]
    return (logits[:, -1, 1] - logits[:, -1, 2]).mean()


def head_by_position(model, clean, corrupt, stride=1, tuned=True):
    """One hooked run for each cell, or for each `stride`th cell."""
    donor, own = cached(model, clean, "hook_z"), cached(model, corrupt, "hook_resid_pre")
    sizes = model.cfg.n_layers, model.cfg.n_heads, clean.shape[1]
    effects = []
    for layer, head, position in [*itertools.product(*map(range, sizes))][::stride]:
        name = f"blocks.{layer}.attn.hook_z"

        def patch(z, hook, place=(slice(None), position, head), new=donor[name]):
            z[place] = new[place]
            return z

        resid = own[f"blocks.{layer}.hook_resid_pre"] if tuned else None
        effects.append(last_gap(model, corrupt, resid, layer, [(name, patch)]))
    return torch.stack(effects)


def edges_one_at_a_time(model, clean, corrupt, edges, tuned=True):
    """One hooked run for each edge. Only its reader is recomputed, so no input is split by head."""
    sites = "hook_resid_pre", "hook_z", "hook_attn_out", "hook_mlp_out", "hook_resid_post"
    ours, theirs = (cached(model, toks, *sites) for toks in (clean, corrupt))

    @functools.cache
    def change(writer):
        if writer == "embed":
            return theirs["resid_pre", 0] - ours["resid_pre", 0]
        if writer.startswith("mlp"):
            return theirs["mlp_out", int(writer[3:])] - ours["mlp_out", int(writer[3:])]
        layer, head = map(int, writer.split("."))
        moved = theirs["z", layer][:, :, head] - ours["z", layer][:, :, head]
        return moved @ model.blocks[layer].attn.W_O[head]

    effects, depth = [], model.cfg.n_layers
    for writer, reader in (edge.split("->") for edge in edges):
        if reader == "logits":
            resid = ours["resid_post", depth - 1] + change(writer)
            hooks = [] if tuned else [(f"blocks.{depth - 1}.hook_resid_post", _put(resid))]
            effects.append(last_gap(model, clean, resid if tuned else None, depth, hooks))
            continue
        layer = int(reader.removeprefix("mlp").split(".")[0])
        resid = ours["resid_pre", layer]
        hook = _reread(model.blocks[layer], layer, reader, resid + change(writer), ours)
        effects.append(last_gap(model, clean, resid if tuned else None, layer, [hook]))
    return torch.stack(effects)


def _put(new):
    return lambda x, hook: new


def _reread(block, layer, reader, stream, cache):
    """The hook that gives a reader's output for a changed stream."""
    if reader.startswith("mlp"):
        stream = stream if block.cfg.parallel_attn_mlp else stream + cache["attn_out", layer]
        new = block.mlp(block.ln2(stream))
        return f"blocks.{layer}.hook_mlp_out", _put(new)
    _, head, side = reader.split(".")
    names = (f"{kind}_{side.upper()}" for kind in "Wb")
    W, b = (getattr(block.attn, f"_{x}", getattr(block.attn, x))[int(head)] for x in names)

    def patch(x, hook):
        x[:, :, int(head)] = block.ln1(stream) @ W + b
        return x

    return f"blocks.{layer}.attn.hook_{side}", patch


def brute_force(model, task, toks):
    return sum((model(x)[:, -1].argmax(-1) != task.label(x)[:, -1]).sum() for x in toks.split(2000))


def wrong_sums(model, toks):
    """Which additions fail. The last digit is not run, and the batches have the best size."""
    said = [model(x[:, :-1])[:, -4:].argmax(-1) for x in toks.split(250)]
    return (torch.cat(said) != toks[:, -4:]).any(1)


def every_row(model, toks):
    return model.run_with_hooks(toks, fwd_hooks=[("blocks.0.hook_walks", lambda x, hook: None)])
