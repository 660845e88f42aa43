"""Attribution by component and by token, paths through MLPs, and flow graphs.

The reference is the model itself, made linear by hooks that hold its patterns, scales and ratios.
"""

import itertools

import pytest
import torch

import interp
from interp.circuits.paths import count_paths, list_paths
from interp.errors import InputError, LabelError
from interp.nodes import Kind, Node
from tests.architectures.configs import configured
from tests.architectures.hook_loops import GAP, run
from tests.helpers import assert_close, needs_hooked_transformer, random_model, random_toks

pytestmark = needs_hooked_transformer
KINDS = {
    "gelu": {},
    "relu": {"act_fn": "relu", "normalization_type": "RMS"},
    "solu": {"act_fn": "solu"},
    "gated": {"gated_mlp": True, "act_fn": "silu", "n_key_value_heads": 2},
    "parallel": {"parallel_attn_mlp": True},
}
TOKS = random_toks(batch=1)
PRECISION = 1e-6


@pytest.fixture(params=KINDS)
def model(request):
    return configured(KINDS[request.param], torch.float64)


class Frozen:
    def __init__(self, model):
        self.model = model
        self.cache = model.run_with_cache(TOKS)[1]

    def gap(self, edits):
        """The linear model's last logit difference, with more edits after those that hold it."""
        held = {x: self.cache[x] for x in self.cache if x.endswith(("hook_pattern", "hook_scale"))}
        for layer in range(2):
            pre, post = (f"blocks.{layer}.mlp.hook_{x}" for x in ("pre", "post"))
            if self.model.cfg.gated_mlp:
                held[pre] = self.cache[pre]
            else:
                seen = {}
                ratio = self.cache[post] / self.cache[pre]
                held[pre] = lambda x, seen=seen: seen.setdefault("pre", x)
                held[post] = lambda x, seen=seen, ratio=ratio: ratio * seen["pre"]
        for name, edit in edits.items():
            first = held.get(name, lambda x: x)
            held[name] = lambda x, first=first, edit=edit: edit(first(x))
        logits = run(self.model, TOKS, held)[0][0, -1]
        return logits[1] - logits[2]

    def lost_without(self, name, index, left=0):
        def remove(x):
            x[(0, *index)] = left
            return x

        return self.gap({}) - self.gap({name: remove})

    def share_of(self, place):
        node, position = place
        if node.kind is Kind.EMBED:
            return self.lost_without("blocks.0.hook_resid_pre", [position])
        site = "attn.hook_z" if node.is_head else "mlp.hook_post"
        is_gated = self.model.cfg.gated_mlp and not node.is_head  # Its b_in follows the gate.
        left = self.model.blocks[node.layer].mlp.b_in[node.index] if is_gated else 0
        return self.lost_without(f"blocks.{node.layer}.{site}", [position, node.index], left)


@torch.no_grad()
def test_heads_and_neurons_are_the_caches_own_arithmetic():
    model, toks = configured({"normalization_type": "LNPre"}, torch.float64), random_toks()
    cache = model.run_with_cache(toks)[1]
    stack, labels = cache.get_full_resid_decomposition(apply_ln=True, return_labels=True)
    theirs = dict(zip(labels, stack @ model.W_U, strict=True))
    ours = interp.dla_by_component(model, toks, by="neuron")
    assert len(ours.paths) == 1 + 2 * (4 + 20) + 1
    for layer in range(2):
        for head in range(4):
            assert_close(ours[f"{layer}.{head}"], theirs[f"L{layer}H{head}"], PRECISION)
        for neuron in range(20):
            assert_close(ours[f"mlp{layer}.{neuron}"], theirs[f"L{layer}N{neuron}"], PRECISION)
    assert_close(ours["embed"], theirs["embed"] + theirs["pos_embed"], PRECISION)
    stack, labels = cache.decompose_resid(apply_ln=True, return_labels=True)
    by_layer = interp.dla_by_component(model, toks, by="layer")
    assert_close(by_layer["attn1"], stack[labels.index("1_attn_out")] @ model.W_U, PRECISION)
    assert_close(by_layer["mlp0"], stack[labels.index("0_mlp_out")] @ model.W_U, PRECISION)


@pytest.mark.parametrize("tool", [interp.dla_by_component, interp.dla_by_token])
def test_a_target_for_each_position_and_a_position_for_each_input(tool):
    model, toks, targets = random_model("mlp"), random_toks(), random_toks(5)
    whole = tool(model, toks).values
    expected = (
        whole.gather(3, targets.expand(len(whole), -1, -1)[..., None])[..., 0] - whole[..., 0]
    )
    assert_close(tool(model, toks, target=targets, versus=0).values, expected)
    picked = tool(model, toks, target=targets, versus=0, position=[5, 0, 2]).values
    assert_close(picked, expected[:, [0, 1, 2], [5, 0, 2]])


@pytest.mark.parametrize("tool", [interp.dla_by_component, interp.dla_by_token])
@pytest.mark.parametrize("options", [{"n_layers": 0}, {}], ids=["no layers", "many inputs"])
def test_unusual_sizes(tool, options):
    model, toks = random_model("mlp", **options), random_toks(batch=8000)
    choices = {"by": "neuron"} if tool is interp.dla_by_component else {}
    assert_close(tool(model, toks, position=-1, **choices).values.sum(0), model(toks)[:, -1])


def test_each_token_gets_what_is_lost_without_its_embedding(model):
    frozen, ours = Frozen(model), interp.dla_by_token(model, TOKS, position=-1, **GAP)
    for position in range(6):
        lost = frozen.lost_without("blocks.0.hook_resid_pre", [position])
        assert_close(ours[position], lost[None], PRECISION)
    assert_close(
        ours["bias"], frozen.gap({"blocks.0.hook_resid_pre": torch.zeros_like})[None], 1e-6
    )


def test_paths_through_a_neuron_or_an_mlp_are_what_is_lost_without_it(model):
    """What the biases do is the same without the embeddings, so it is subtracted."""
    options = {"position": -1, "through_mlps": ["mlp0.3", "mlp1.7"], **GAP}
    frozen, ours = Frozen(model), interp.dla_by_path(model, TOKS, **options)

    def keeping(layer, neurons):
        mask = torch.zeros(20).index_fill(0, torch.tensor(neurons, dtype=torch.long), 1)
        return {f"blocks.{layer}.mlp.hook_post": lambda x: x * mask}

    def from_embeddings(edits):
        return frozen.gap(edits) - frozen.gap(edits | {"blocks.0.hook_resid_pre": torch.zeros_like})

    def total(wanted):
        return sum(ours[x][0] for x in ours.paths if wanted(x.split("->")))

    only_3, none = keeping(0, [3]), keeping(0, [])
    assert_close(
        total(lambda path: "mlp0.3" in path), from_embeddings(only_3) - from_embeddings(none), 1e-6
    )
    others = keeping(1, [x for x in range(20) if x != 7])
    both = [from_embeddings(a | b) for a in (only_3, none) for b in (others, keeping(1, []))]
    through_both = total(lambda path: {"mlp0.3", "mlp1"} <= set(path))
    assert_close(through_both, both[0] - both[1] - both[2] + both[3], PRECISION)
    assert ("0.1->mlp0" in ours.paths) != model.cfg.parallel_attn_mlp

    some = interp.dla_by_path(model, TOKS, top_k=8, **options)
    assert_close(some.values[:8], torch.stack([ours[path] for path in some.paths[:8]]))
    assert some.values[:8].abs().mean() > 3 * ours.values[:-1].abs().mean()
    assert interp.dla_by_path(model, TOKS, top_k=1000, **options).paths[:-2] == ours.paths[:-1]


def test_a_neuron_whose_input_is_zero_passes_on_its_derivative():
    model = configured({"normalization_type": None}, torch.float64)
    mlp = model.blocks[1].mlp
    before = model.run_with_cache(TOKS)[1]["pre", 1][0, -1, 0]
    mlp.b_in.data[0] -= before
    options = {"position": -1, "through_mlps": ["mlp1.0"], **GAP}
    embedding = model.embed.W_E[TOKS[0, -1]] + model.W_pos[5]
    linear = embedding @ mlp.W_in[:, 0] * mlp.W_out[0] @ (model.W_U[:, 1] - model.W_U[:, 2])
    assert_close(interp.dla_by_path(model, TOKS, **options)["mlp1.0"][0], linear / 2)
    mlp.W_in.data[:, 0], mlp.b_in.data[0] = 0, 0
    assert interp.dla_by_path(model, TOKS, **options)["mlp1.0"] == 0


@pytest.mark.parametrize(("max_length", "parallel"), [*itertools.product([None, 0, 2], [0, 1])])
def test_paths_are_counted_as_they_are_listed(max_length, parallel):
    mlps = [Node(kind, layer) for layer in range(3) for kind in (Kind.MLP, Kind.NEURON)]
    nodes = [*(Node.head(layer, index) for layer in range(3) for index in range(2)), *mlps]
    for through in ({}, {node: node.depth - parallel for node in mlps}):
        assert count_paths(nodes, max_length, through) == len(
            list_paths(nodes, max_length, through)
        )


def test_each_node_of_a_flow_graph_has_what_is_lost_without_it(model):
    frozen, graph = Frozen(model), interp.flow_graph(model, TOKS, edges=30, **GAP)
    _, *places = graph.shares
    assert {place.node.kind for place in places} >= {Kind.EMBED, Kind.HEAD, Kind.NEURON}
    assert_close([graph.shares[x] for x in places], [frozen.share_of(x) for x in places], PRECISION)
    arriving = graph.to_frame().groupby("reader")["share"].sum()
    assert_close(arriving.tolist(), [graph[reader] for reader in arriving.index])


def test_with_every_edge_and_no_bias_nothing_remains():
    model = configured({"n_heads": 2, "d_mlp": 3}, torch.float64)
    for name, weight in model.named_parameters():
        weight.data *= not name.rpartition(".")[2].startswith("b")
    graph = interp.flow_graph(model, TOKS[:, :3], edges=1000, **GAP)
    assert len(graph.edges) < 1000 and max(map(abs, graph.remainders.values())) < 1e-9
    for place, share in list(graph.shares.items())[1:]:
        assert_close(sum(edge.share for edge in graph.edges if edge.writer == place), share)


def test_the_lens_is_the_model_stopped_early():
    model, toks = configured({}, torch.float64), random_toks()
    ours = interp.logit_by_layer(model, toks, 1, 2, position=-1)
    for layers in range(3):
        logits = model.unembed(model.ln_final(model(toks, stop_at_layer=layers)))[:, -1]
        assert_close(ours[layers], logits[:, 1] - logits[:, 2], PRECISION)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: interp.dla_by_component(x, TOKS, by="heads"), LabelError, "mean 'head'"),
        (lambda x: interp.dla_by_path(x, TOKS, through_mlps=["mlp0.20"]), LabelError, "to mlp1.19"),
        (lambda x: interp.flow_graph(x, random_toks()), InputError, "one input, and there are 3"),
        (lambda x: interp.flow_graph(x, TOKS, edges=0), InputError, "edges"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(configured({}))
