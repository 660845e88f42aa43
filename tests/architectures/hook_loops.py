"""Each tool beside the same work done with plain TransformerLens hooks, one prompt at a time.

The references read no weight but W_O and no config field. They get everything else by feeding the
model's own modules through hooks, so they are right for any architecture.
"""

import itertools
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import interp
from interp.errors import CheckpointError, UnsupportedError
from tests.helpers import assert_close

GAP = {"target": 1, "versus": 2}


class Echo(interp.Task):
    vocab, seq_len, alphabet = tuple(f"t{i}" for i in range(23)), 5, (0, 1, 2, 3)

    def label(self, toks):
        return toks


def run(model, toks, edits=(), keep=()):
    """Logits and activations, with each edit a function or a value to put in."""
    cache = {}

    def hook_for(edit):
        def hook(x, hook):
            return (edit(x.clone()) if callable(edit) else edit.expand_as(x).clone()).to(x.dtype)

        return hook

    hooks = [(name, hook_for(edit)) for name, edit in dict(edits).items()]
    hooks += [(name, lambda x, hook, name=name: cache.update({name: x.clone()})) for name in keep]
    with torch.no_grad():
        return model.run_with_hooks(toks, fwd_hooks=hooks), cache


def at(model, toks, name, edits=()):
    return run(model, toks, edits, [name])[1][name]


def gap(logits):
    return float(logits[0, -1, 1].double() - logits[0, -1, 2].double())


def put(index, new):
    def edit(x):
        x[index] = new[index].to(x.dtype)
        return x

    return edit


@dataclass
class Case:
    """A model with two layers, and prompts as lists of ids. `wrap` makes them a user's input."""

    model: Any
    bare: Any
    """The same model without the user's hooks."""
    clean: list
    corrupt: list
    wrap: Any = list
    precision: float = 2e-4

    @cached_property
    def pairs(self):
        both = zip(self.clean, self.corrupt, strict=True)
        return [(torch.tensor([a]), torch.tensor([b])) for a, b in both]

    @cached_property
    def inputs(self):
        return self.wrap(self.clean), self.wrap(self.corrupt)

    def close(self, ours, theirs):
        assert_close(ours, theirs, self.precision)

    def mean_change(self, edits_for):
        """The mean change in the last logit difference, with each pair's own edits."""
        changes = [
            gap(run(self.model, a, edits_for(a, b))[0]) - gap(run(self.model, a)[0])
            for a, b in self.pairs
        ]
        return sum(changes) / len(changes)

    def W_O(self, layer, head):
        return self.model.blocks[layer].attn.W_O[head].detach()

    def scale(self, toks, norm):
        name = f"{norm}.hook_scale"
        if name not in self.model.hook_dict:
            return None
        return at(self.model, toks, name).flatten(2)[..., :1]

    def linear(self, x, layer, site, scale):
        """The linear part of the map from the stream to a head's site, or to the logits."""
        stream = (
            "blocks.1.hook_resid_post" if site == "logits" else f"blocks.{layer}.hook_resid_pre"
        )
        norm = "ln_final" if site == "logits" else f"blocks.{layer}.ln1"
        toks = torch.zeros(x.shape[:2], dtype=torch.long)

        def frozen(own):
            return (scale[..., None] if own.ndim == 4 else scale).expand_as(own)

        def read(given):
            edits = {stream: given} | ({} if scale is None else {f"{norm}.hook_scale": frozen})
            if site == "logits":
                return run(self.bare, toks, edits)[0]
            return at(self.bare, toks, f"blocks.{layer}.attn.hook_{site}", edits)

        return read(x) - read(0 * x)

    def of_head(self, x, head):
        return x[:, :, head * x.shape[2] // self.model.cfg.n_heads]

    def along(self, toks, path):
        """What a path such as `mlp0->1.2` adds to the stream."""
        x = at(self.model, toks, "blocks.0.hook_resid_pre")
        for node in path.split("->"):
            if node.startswith("mlp"):
                x = at(self.model, toks, f"blocks.{node[3]}.hook_mlp_out")
            elif node != "direct":
                layer, head = map(int, node.split("."))
                v = self.linear(x, layer, "v", self.scale(toks, f"blocks.{layer}.ln1"))
                pattern = at(self.model, toks, f"blocks.{layer}.attn.hook_pattern")[:, head]
                x = pattern.to(v) @ self.of_head(v, head) @ self.W_O(layer, head)
        return x


def activations(case):
    sites = {"q": "attn.hook_q", "k": "attn.hook_k", "v": "attn.hook_v", "z": "attn.hook_z"}
    for site, hook in sites.items():
        by, name = ("head", "position"), f"blocks.0.{hook}"
        ours = interp.patch(case.model, *case.inputs, name, by=by, at={"position": [1, -1]}, **GAP)
        heads = at(case.model, case.pairs[0][0], name).shape[2]
        assert ours.values.shape == (heads, 2), site
        for head, (column, position) in itertools.product((0, heads - 1), enumerate((1, -1))):
            index = 0, position, head
            expected = case.mean_change(
                lambda a, b, name=name, index=index: {name: put(index, at(case.model, b, name))}
            )
            case.close(ours.values[head, column], expected)
    for site in ("resid_pre", "attn_out", "mlp_out", "resid_post"):
        ours = interp.patch(case.model, *case.inputs, site, at={"position": -2}, **GAP)
        for layer in (0, 1):
            name = f"blocks.{layer}.hook_{site}"
            expected = case.mean_change(
                lambda a, b, name=name: {name: put((0, -2), at(case.model, b, name))}
            )
            case.close(ours[layer], expected)


def ablation(case):
    name = "blocks.1.attn.hook_v"
    values = [at(case.model, a, name)[0].double() for a, _ in case.pairs]
    longest = max(map(len, values))
    mean = torch.stack(
        [torch.stack([v[p] for v in values if len(v) > p]).mean(0) for p in range(longest)]
    )
    ours = interp.ablate(case.model, case.inputs[0], name, by="head", **GAP)
    expected = case.mean_change(
        lambda a, b: {name: put((..., 1, slice(None)), mean[None, : a.shape[1]])}
    )
    case.close(ours[1], expected)


def patterns_patched(case):
    name = "blocks.1.attn.hook_pattern"
    ours = interp.patch(case.model, *case.inputs, name, by="head", **GAP)

    def through_z(a, b):
        """Worked out at z, which every model reads back."""
        v = case.of_head(at(case.model, a, "blocks.1.attn.hook_v"), 3)
        z = at(case.model, b, name)[:, 3].to(v) @ v
        return {
            "blocks.1.attn.hook_z": put((..., 3, slice(None)), z[:, :, None].expand(-1, -1, 4, -1))
        }

    direct = case.mean_change(lambda a, b: {name: put((0, 3), at(case.model, b, name))})
    assert direct or not case.mean_change(through_z)
    case.close(ours[3], direct)


def edge_edits(case, clean, corrupt, edge):
    """The reader's new output, from a run in which the model itself reads the changed stream."""
    model, (writer, reader) = case.model, edge.split("->")

    def output(toks):
        if writer == "embed":
            return at(model, toks, "blocks.0.hook_resid_pre")
        if writer.startswith("mlp"):
            return at(model, toks, f"blocks.{writer[3:]}.hook_mlp_out")
        layer, head = map(int, writer.split("."))
        return at(model, toks, f"blocks.{layer}.attn.hook_z")[:, :, head] @ case.W_O(layer, head)

    change = output(corrupt) - output(clean)
    if reader == "logits":
        return {f"blocks.{model.cfg.n_layers - 1}.hook_resid_post": lambda x: x + change}
    block = f"blocks.{reader[3:] if reader.startswith('mlp') else reader.split('.')[0]}"
    shifted = {f"{block}.hook_resid_pre": lambda x: x + change}
    if reader.startswith("mlp"):
        shifted[f"{block}.hook_attn_out"] = at(model, clean, f"{block}.hook_attn_out")
        return {f"{block}.hook_mlp_out": at(model, clean, f"{block}.hook_mlp_out", shifted)}
    _, head, side = reader.split(".")
    name = f"{block}.attn.hook_{side}"
    return {name: put((..., int(head), slice(None)), at(model, clean, name, shifted))}


def edges(case):
    same = interp.patch_edges(case.model, case.inputs[0], case.inputs[0], **GAP)
    assert same.values.abs().max() <= case.precision / 10 * max(1, abs(same.baseline))
    ours = interp.patch_edges(case.model, *case.inputs, **GAP)
    for edge in (
        *("embed->0.3.q", "embed->0.1.k", "embed->mlp0", "0.2->1.3.q", "0.3->1.1.k"),
        *("mlp0->1.0.v", "0.1->mlp1", "1.2->logits", "mlp1->logits"),
    ):
        case.close(ours[edge], case.mean_change(lambda a, b, e=edge: edge_edits(case, a, b, e)))
    toks, name = case.pairs[0][0], "blocks.0.hook_mlp_out"
    silenced = at(case.bare, toks, name, {"blocks.0.attn.hook_z": torch.zeros(())})
    assert ("0.0->mlp0" in ours.axes["edge"]) != silenced.equal(at(case.bare, toks, name))


def attribution(case):
    ours = interp.dla_by_path(case.model, case.inputs[0])
    cut = any(path.startswith("hook") for path in ours.paths)  # Then a hook starts its own paths.
    for row, (toks, _) in enumerate(case.pairs):
        real = row, slice(toks.shape[1])
        case.close(ours.values.double().sum(0)[real], run(case.model, toks)[0][0])
        assert not ours.values[:, row, toks.shape[1] :].any()
        for path in (
            ("direct", "mlp1") if cut else ("direct", "0.3", "0.1->1.2", "mlp0->1.3", "mlp1")
        ):
            x, scale = case.along(toks, path), case.scale(toks, "ln_final")
            case.close(ours[path][real], case.linear(x, 1, "logits", scale)[0])


def scores(case):
    ours = interp.attention_by_path(case.model, case.inputs[0], "1.3")
    cut = any(path.startswith("hook") for path in ours.axes["key_path"])
    name = "blocks.1.attn.hook_pattern"
    for row, (toks, _) in enumerate(case.pairs):
        real = row, slice(toks.shape[1]), slice(toks.shape[1])
        visible = ours.visible[real]

        def attention(values, visible=visible):
            return values.double().masked_fill(~visible, -torch.inf).softmax(-1)

        case.close(
            attention(ours.values.double().sum((0, 1))[real]), at(case.model, toks, name)[0, 3]
        )
        paths, scale = (
            {"q": "mlp0", "k": "direct" if cut else "0.2"},
            case.scale(toks, "blocks.1.ln1"),
        )
        sides = {
            f"blocks.1.attn.hook_{side}": case.linear(case.along(toks, path), 1, side, scale)
            for side, path in paths.items()
        }
        alone = at(case.model, toks, name, sides)[0, 3]
        case.close(attention(ours[paths["q"], paths["k"]][real]), alone)
        assert not ours.values[(..., *real)][:, :, ~visible].any()


def patterns(case):
    ours = interp.attention_patterns(case.model, case.inputs[0])
    for row, (toks, _) in enumerate(case.pairs):
        own = at(case.model, toks, "blocks.1.attn.hook_pattern")[0, 2]
        case.close(ours["1.2"][row, : len(own), : len(own)], own)


def _mean_scale(case, norm):
    scales = [case.scale(toks, norm) for toks, _ in case.pairs]
    return None if scales[0] is None else torch.cat([x[0, 1:] for x in scales]).mean().view(1, 1, 1)


def _token_embeddings(case):
    """[token, 1, d_model]: the stream that each token starts, without its position."""
    has_positions = "hook_pos_embed" in case.bare.hook_dict
    edits = {"hook_pos_embed": torch.zeros(())} if has_positions else {}
    return at(case.bare, torch.arange(23)[:, None], "blocks.0.hook_resid_pre", edits)


def ov(case):
    ours, x = interp.full_ov_circuits(case.model, case.inputs[0]), _token_embeddings(case)
    final = _mean_scale(case, "ln_final")
    case.close(ours["direct"], case.linear(x, 1, "logits", final)[:, 0])
    for layer, head in ((0, 3), (1, 1)):
        v = case.linear(x, layer, "v", _mean_scale(case, f"blocks.{layer}.ln1"))
        x = case.of_head(v, head) @ case.W_O(layer, head)
    case.close(ours["0.3->1.1"], case.linear(x, 1, "logits", final)[:, 0])


def qk(case):
    ours, x = interp.full_qk_circuits(case.model, case.inputs[0])["1.3"], _token_embeddings(case)
    toks = max((toks for toks, _ in case.pairs), key=torch.numel)
    length, scale = toks.shape[1], _mean_scale(case, "blocks.1.ln1")
    sides = {
        f"blocks.1.attn.hook_{side}": case.linear(x, 1, side, scale)[:length, 0][None]
        for side in "qk"
    }
    own = at(case.bare, toks, "blocks.1.attn.hook_pattern", sides)[0, 3]
    hidden = ours[23:-1, 23:-1].isinf()
    case.close(ours[:length, :length].double().masked_fill(hidden, -torch.inf).softmax(-1), own)


def roles(case):
    task, name = Echo(), "blocks.1.attn.hook_pattern"
    ours, toks = interp.head_roles(case.model, task, size=12), task.sample(12, seed=42).toks
    no_queries = {"blocks.1.attn.hook_q": torch.zeros(())}
    seen = (at(case.model, toks, name, no_queries)[:, 2] > 0).double()
    even = (seen / seen.sum(-1, keepdim=True)).diagonal(0, 1, 2)
    own = at(case.model, toks, name)[:, 2].diagonal(0, 1, 2).double()
    chosen = (toks == 1) & (even > 0) & (even < 1)
    expected = (own - even)[chosen].sum() / (1 - even)[chosen].sum()
    case.close(ours.scores.at(role="self-attending", head="1.2", token="t1"), expected)


def verification(case):
    ours = interp.verify(case.model, Echo(), max_len=4, progress=False)
    whole, start = (run(case.model, torch.tensor([x]))[0][0, 0] for x in ([0, 1, 2, 3], [0]))
    is_causal = torch.allclose(whole, start, rtol=case.precision / 4, atol=case.precision / 4)
    for length, failures in ours.failures_by_length.items():
        toks = torch.tensor([*itertools.product(range(4), repeat=length)])
        logits = run(case.model, toks)[0].double()
        margins = logits.gather(2, toks[..., None])[..., 0] - logits.scatter(
            2, toks[..., None], -1e9
        ).amax(2)
        margins = margins[:, -1] if is_causal else margins.amin(1)
        assert failures == (margins <= 0).sum()
        case.close(ours.lengths["smallest_margin"][length - 1], margins.min())


def saving(case):
    with tempfile.TemporaryDirectory() as folder:
        copy = interp.load_model(interp.save_model(case.model, Path(folder) / "m.safetensors"))
    for toks, _ in case.pairs:
        case.close(*(run(model, toks)[0].double().log_softmax(-1) for model in (copy, case.model)))


TOOLS = {
    "`patch`, `ablate`": (activations, ablation),
    "`pattern` site": (patterns_patched,),
    "Edges": (edges,),
    "`dla_by_path`": (attribution,),
    "`attention_by_path`": (scores,),
    "OV": (ov,),
    "QK": (qk,),
    "Patterns, roles": (patterns, roles),
    "`verify`": (verification,),
    "`save_model`": (saving,),
}


def works(case, column):
    """True if the tools match their hook loops, and False if they refuse. Anything else raises."""
    try:
        for check in TOOLS[column]:
            check(case)
    except UnsupportedError, CheckpointError:
        return False
    return True
