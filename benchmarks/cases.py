"""What is timed. `targets` has rivals to beat; the rest check that cost follows size."""

import tempfile
from functools import partial as do
from pathlib import Path

import torch

import interp
from benchmarks import baselines as usual
from benchmarks.harness import Case
from interp.training.transformer_recipe import TransformerRecipe
from tests.architectures.configs import configured
from tests.helpers import IOI, load_bridge, load_gpt2

TASK, MODEL, PROPAGATOR = (
    interp.get_task("first-unique"),
    interp.load_model("first-unique"),
    interp.load_model("propagator"),
)
GAP = {"target": 1, "versus": 2}
SWEEP = {"by": ("layer", "head", "position"), "denoise": True}
ONCE, LOOP, PLAIN_LOOP = "one forward pass", "a tuned hook loop", "a plain hook loop"
DECOMPOSITION = "get_full_resid_decomposition"


def search_question(vertices):
    return interp.get_task("search", vertices=vertices).test_set((vertices - 1) // 2).question()


def warm_up():
    """Imports and compilation happen once, before any process is forked."""
    for name in interp.__all__:
        getattr(interp, name)
    interp.verify(MODEL, max_len=2, progress=False)
    interp.find_adversarial(PROPAGATOR, budget=100)
    interp.probe(PROPAGATOR, size=10).plot()


def targets():
    toks = TASK.sample(1000).toks
    yield Case(
        "dla_by_path",
        "1,000 sequences",
        do(interp.dla_by_path, MODEL, toks),
        "textbook attribution",
        do(usual.textbook_attribution, MODEL, toks),
    )
    many = TASK.sample(100_000).toks
    yield Case(
        "Task.label",
        "100,000 sequences",
        do(TASK.label, many),
        "a Python loop",
        do(usual.label_in_a_loop, many, 10),
    )
    for size in (10, 100, 1000):
        pair = toks[:size], toks.roll(1, 0)[:size]
        yield Case(
            "patch, head by position",
            f"{size:,} sequences",
            do(interp.patch, MODEL, *pair, **SWEEP, **GAP),
            LOOP,
            do(usual.head_by_position, MODEL, *pair),
        )
        edges = interp.patch_edges(MODEL, *pair).axes["edge"]
        yield Case(
            "patch_edges",
            f"{size:,} sequences",
            do(interp.patch_edges, MODEL, *pair, **GAP),
            LOOP,
            do(usual.edges_one_at_a_time, MODEL, *pair, edges),
        )
    for max_len in (6, 7):
        sample, count = TASK.sample(500_000).toks[:, : max_len + 1], 10**max_len
        yield Case(
            "verify",
            f"{max_len} letters",
            do(interp.verify, MODEL, max_len=max_len, progress=False),
            "batched brute force",
            do(usual.brute_force, MODEL, TASK, sample),
            len(sample) / count,
        )
    adder, sums = interp.load_model("addition"), interp.get_task("addition").sample(200_000).toks
    yield Case(
        "verify, addition",
        "25 million sums",
        do(interp.verify, adder, progress=False),
        "batched brute force",
        do(usual.wrong_sums, adder, sums),
        len(sums) / 5000**2,
    )
    yield Case(
        "search questions", "100,000 at 49 vertices", do(interp.get_task("search").sample, 100_000)
    )
    for vertices in (250, 1000):
        asked = search_question(vertices).tokens()
        yield Case(
            "propagator",
            f"{vertices:,} vertices",
            do(PROPAGATOR, asked),
            "solving for every row",
            do(usual.every_row, PROPAGATOR, asked),
        )


def gpt2():
    model, names = load_gpt2(), {"target": " Mary", "versus": " John"}
    clean, corrupt = model.to_tokens(IOI), model.to_tokens(IOI.replace(", John", ", Mary"))
    yield Case(
        "dla_by_path",
        "top 50 paths",
        do(interp.dla_by_path, model, clean, position=-1, top_k=50, **names),
    )
    yield from _splits(model, names)
    yield Case("full_ov_circuits", "factored", do(interp.full_ov_circuits, model))
    baseline = do(usual.head_by_position, model, clean, corrupt, stride=29)
    yield Case(
        "patch, head by position",
        "2,160 cells",
        do(interp.patch, model, clean, corrupt, **SWEEP, **names),
        LOOP,
        baseline,
        75 / 2160,
    )
    yield Case(
        "patch_edges, estimate",
        "32,491 edges",
        do(interp.patch_edges, model, clean, corrupt, estimate=True, **names),
    )


def _splits(model, names):
    places = ("store", "park", "beach", "school", "office", "market", "station", "garden")
    prompts = [
        IOI.replace("store", x).replace("drink", y) for x in places for y in ("book", "ring")
    ]
    toks, asked = model.to_tokens(prompts), {"position": -1, **names}
    floor, ids = (ONCE, do(model, toks)), [*map(model.to_single_token, names.values())]
    for by in ("head", "neuron"):
        ours = do(interp.dla_by_component, model, toks, by=by, **asked)
        theirs = do(usual.full_decomposition, model, toks, *ids, by == "neuron")
        yield Case(f"dla_by_component, {by}", "16 prompts", ours, *floor)
        for kind, rival in (("tuned", theirs), ("plain", do(theirs, tuned=False))):
            name = f"{kind} {DECOMPOSITION}"
            yield Case(f"dla_by_component, {by}", "16 prompts", ours, name, rival)
            yield Case(f"{name}, {by}", "16 prompts", rival)
    yield Case("dla_by_token", "16 prompts", do(interp.dla_by_token, model, toks, **asked), *floor)
    yield Case("flow_graph", "25 edges", do(interp.flow_graph, model, IOI, **names))


def representations():
    adder, grokked = map(interp.load_model, ("addition", "modular-addition"))
    for n in (100, 10_000):
        toks, size = interp.get_task("addition").sample(n).toks, f"{n:,} sums"
        floor, asked = (ONCE, do(usual.forward, adder, toks)), {"position": 11, **GAP}
        for tool in (interp.dla_by_component, interp.dla_by_token, interp.logit_by_layer):
            yield Case(tool.__name__, size, do(tool, adder, toks, **asked), *floor)
        yield Case("probe", size, do(interp.probe, adder, "carry", toks=toks, position=11), *floor)
        site = "blocks.0.hook_resid_post"
        yield Case("project", size, do(interp.project, adder, site, toks=toks, position=11), *floor)
    for n in (100, 10_000):
        toks, size = interp.get_task("modular-addition").sample(n).toks, f"{n:,} pairs"
        floor = ONCE, do(usual.forward, grokked, toks)
        through = do(interp.dla_by_path, grokked, toks, position=-1, through_mlps=True, **GAP)
        yield Case("dla_by_path, through MLPs", size, through, *floor)
        yield Case(
            "view_neuron", size, do(interp.view_neuron, grokked, "mlp0.1", toks=toks), *floor
        )
    floor = ONCE, do(usual.forward, grokked, interp.get_task("modular-addition").every_input())
    yield Case("spectrum", "W_E", do(interp.spectrum, grokked))
    yield Case("spectrum", "512 neurons, every pair", do(interp.spectrum, grokked, "post"), *floor)
    yield Case("frequency_losses", "every pair", do(interp.frequency_losses, grokked, [5]), *floor)


def architectures():
    shape = {"n_layers": 3, "d_model": 64, "d_head": 16, "d_mlp": 256, "n_ctx": 16}
    features = {
        "rotary": {"positional_embedding_type": "rotary"},
        "grouped": {"n_key_value_heads": 2},
        "gated": {"gated_mlp": True, "act_fn": "silu"},
    }
    toks = torch.randint(23, (100, 16), generator=torch.Generator().manual_seed(0))
    for name, feature in features.items():
        model = configured(shape | feature)
        edges = interp.patch_edges(model, toks[:1], toks[:1]).axes["edge"]
        for size in (4, 100):
            pair, label = (toks[:size], toks.roll(1, 0)[:size]), f"{name}, {size} sequences"
            ours = do(interp.patch, model, *pair, **SWEEP, **GAP)
            loop = do(usual.head_by_position, model, *pair)
            yield Case("patch, head by position", label, ours, LOOP, loop)
            ours = do(interp.patch_edges, model, *pair, **GAP)
            loop = do(usual.edges_one_at_a_time, model, *pair, edges)
            yield Case("patch_edges", label, ours, LOOP, loop)
            yield Case("patch_edges", label, ours, PLAIN_LOOP, do(loop, tuned=False))
    for name, stride in (("EleutherAI/pythia-14m", 5), ("HuggingFaceTB/SmolLM2-135M-Instruct", 97)):
        model = load_bridge(name)
        pair = model.to_tokens(IOI), model.to_tokens(IOI.replace(", John", ", Mary"))
        cells = model.cfg.n_layers * model.cfg.n_heads * pair[0].shape[1]
        ours = do(interp.patch, model, *pair, **SWEEP, **GAP)
        loop = do(usual.head_by_position, model, *pair, stride, tuned=False)
        label, share = (
            f"{name.split('/')[1]}, {cells:,} cells",
            len(range(0, cells, stride)) / cells,
        )
        yield Case("patch, head by position", label, ours, LOOP, loop, share)


def transformer_tools(model, task, shape, n, cheap_only=False):
    """`n` sequences for the tools that look once, and fewer for those that rerun."""
    toks, size = task.sample(n).toks, f"{n:,} {shape}"
    rows = max(1, 10_000 // task.seq_len // (1 + task.seq_len // 40))
    floor, path = (ONCE, do(usual.forward, model, toks, rows)), {"max_length": 1}
    yield Case("evaluate", size, do(interp.evaluate, model, task, data=toks), *floor)
    yield Case("predictions", size, do(interp.predictions, model, toks, task), *floor)
    yield Case("norm_scales", size, do(interp.norm_scales, model, toks), *floor)
    yield Case(
        "full_ov_circuits", size, lambda: interp.full_ov_circuits(model, toks).stacked(), *floor
    )
    yield Case(
        "full_qk_circuits", size, lambda: interp.full_qk_circuits(model, toks)["1.0"], *floor
    )
    yield Case(
        "dla_by_path, top 50",
        size,
        do(interp.dla_by_path, model, toks, position=-1, top_k=50, **GAP),
        *floor,
    )
    yield Case("find_adversarial", size, do(interp.find_adversarial, model, task, budget=n), *floor)
    if cheap_only:
        return
    yield Case("head_roles", size, do(interp.head_roles, model, task, size=n), *floor)
    few, size = toks[: n // 10], f"{n // 10:,} {shape}"
    other, floor = few.roll(1, 0), (ONCE, do(usual.forward, model, few, rows))
    yield Case("attention_patterns", size, do(interp.attention_patterns, model, few), *floor)
    yield Case(
        "attention_by_path", size, do(interp.attention_by_path, model, few, "1.0", **path), *floor
    )
    yield Case("ablate", size, do(interp.ablate, model, few, task=task), *floor)
    yield Case("patch", size, do(interp.patch, model, few, other, task=task), *floor)
    yield Case("patch_edges", size, do(interp.patch_edges, model, few, other, task=task), *floor)
    yield Case(
        "patch_path",
        size,
        do(interp.patch_path, model, few, other, "0.0->1.0.k->logits", task=task),
        *floor,
    )


def transformers():
    for n in (1000, 10_000, 100_000):
        yield from transformer_tools(MODEL, TASK, "first-unique", n, cheap_only=n > 10_000)
    long = interp.get_task("first-unique", letters="abcdefghijklmnopqrstuvwxyz", seq_len=200)
    large = TransformerRecipe(task=long, n_layers=4, n_heads=8, d_model=64).build(torch.Generator())
    for n in (20, 200):
        yield from transformer_tools(large, long, "of length 200, 4 × 8 heads", n)
    yield Case(
        "verify",
        "4 of 26 letters, 4 × 8 heads",
        do(interp.verify, large, long, max_len=4, progress=False),
        "batched brute force",
        do(usual.brute_force, large, long, long.sample(50_000).toks[:, :5]),
        50_000 / 26**4,
    )
    for size in (32, 320):
        yield Case(
            "find_circuit", f"{size} first-unique", do(interp.find_circuit, MODEL, size=size)
        )
    for steps in (100, 1000):
        yield Case(
            "train",
            f"{steps:,} steps",
            do(interp.train, "first-unique", steps=steps, progress=False),
        )
    for steps in (40, 400):
        harden = do(interp.harden, MODEL, rounds=1, steps=steps, budget=25 * steps, progress=False)
        yield Case("harden", f"{steps} steps, budget {25 * steps:,}", harden)
    for size in (100, 1000):
        follow = do(interp.over_training, "first-unique", do(interp.evaluate, size=size))
        yield Case("over_training", f"13 snapshots, {size:,} inputs", follow)
    for size in (8, 80):
        yield Case(
            "show_attention",
            f"{size} first-unique",
            do(interp.show_attention, MODEL, TASK.sample(size)),
        )
    folder = Path(tempfile.mkdtemp())
    for shape, model, task in (("first-unique", MODEL, TASK), ("4 × 8 heads", large, long)):
        failure = interp.find_adversarial(model, task, budget=500, position=-1)[0]
        yield Case("shrink", shape, do(interp.shrink, model, task, failure.toks))
        yield Case("composition_scores", shape, do(interp.composition_scores, model))
        file = interp.save_model(model, folder / f"{model.cfg.n_layers}.safetensors")
        yield Case("save_model", shape, do(interp.save_model, model, file))
        yield Case("load_model", shape, do(interp.load_model, file))
    for name in ("first-unique", "search-transformer"):
        failure = interp.find_adversarial(model := interp.load_model(name), budget=1000)[0]
        yield Case("explain_failure", name, do(interp.explain_failure, model, None, failure))


def graphs():
    joins, folder = interp.load_model("or-join"), Path(tempfile.mkdtemp())
    for vertices in (100, 1000):
        question, size = search_question(vertices), f"{vertices:,} vertices"
        toks, file = question.tokens(), folder / f"{vertices}.csv"
        floor = ONCE, do(PROPAGATOR, toks)
        file.write_text("".join(f"{u},{v}\n" for u, v in question.edges))
        yield Case(
            "read_question", size, do(interp.read_question, file, question.start, question.goal)
        )
        yield Case(
            "predict, ask, vertex_logits", size, do(interp.ask, PROPAGATOR, question), *floor
        )
        yield Case(
            "walk_attribution",
            size,
            lambda q=question: interp.walk_attribution(PROPAGATOR, q).walks,
            *floor,
        )
        loop = "a forward pass for each edge", floor[1], 1 / len(question.edges)
        yield Case(
            "gate_effects, all pairs",
            size,
            lambda q=question: interp.walk_attribution(PROPAGATOR, q).gate_effects,
            *loop,
        )
        yield Case("plot_graph", size, do(interp.plot_graph, question))
        yield Case("explore", size, do(interp.explore, PROPAGATOR, question))
    for vertices in (25, 250):
        question, size = search_question(vertices), f"{vertices} vertices"
        floor = ONCE, do(joins, question.tokens())
        for tool in (interp.depth_readout, interp.logit_by_layer, interp.witness_tree):
            yield Case(tool.__name__, size, do(tool, joins, question), *floor)
        yield Case(
            "join_by_middle",
            size,
            do(interp.join_by_middle, joins, question, 1, question.start, question.goal),
            *floor,
        )
        yield Case("drive", size, do(interp.drive, PROPAGATOR, question))
    searcher = interp.load_model("search-transformer")
    for size in (10, 100):
        yield Case("probe", f"size={size}", do(interp.probe, joins, size=size))
        yield Case("path_merging", f"size={size}", do(interp.path_merging, searcher, size=size))
        yield Case(
            "accuracy_by_depth", f"size={size}", do(interp.accuracy_by_depth, joins, size=size)
        )
        for tool in (interp.depth_law, interp.size_law):
            yield Case(tool.__name__, f"size={size}", do(tool, size=size))
        yield Case(
            "comb_experiment", f"size={size}", do(interp.comb_experiment, PROPAGATOR, size=size)
        )
    for vertices in (50, 500):
        yield Case("margin_law", f"{vertices} vertices", do(interp.margin_law, [vertices]))
    for budget in (500, 5000):
        toks = interp.get_task("search").sample(budget).toks
        yield Case(
            "find_adversarial",
            f"{budget:,} graphs",
            do(interp.find_adversarial, PROPAGATOR, budget=budget),
            ONCE,
            do(usual.forward, PROPAGATOR, toks, 16),
        )
