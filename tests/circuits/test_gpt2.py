import pytest
import torch

import interp
from tests.helpers import IOI, assert_close, load_gpt2

pytestmark = pytest.mark.gpt2
NAMES = {"target": " Mary", "versus": " John"}


@torch.no_grad()
def test_the_name_movers():
    gpt2 = load_gpt2()
    mary, john = map(gpt2.to_single_token, NAMES.values())
    logits, dla = gpt2(IOI)[0, -1], interp.dla_by_path(gpt2, IOI, position=-1, top_k=50, **NAMES)
    assert dla.values.shape == (52, 1)
    assert_close(dla.values.sum(), logits[mary] - logits[john], 1e-4)
    by_last_head = {}
    for path in dla.paths[:-2]:
        last = path.split("->")[-1]
        by_last_head[last] = by_last_head.get(last, 0) + dla[path].item()
    assert set(sorted(by_last_head, key=by_last_head.get)[-2:]) == {"9.9", "9.6"}

    circuits = interp.full_ov_circuits(gpt2)
    eigenvalues = torch.linalg.eigvals(gpt2.W_O[9, 9] @ gpt2.W_U @ gpt2.W_E @ gpt2.W_V[9, 9])
    assert_close(
        circuits.copying_score("9.9"), eigenvalues.sum().real / eigenvalues.abs().sum(), 1e-3
    )
    raised = (gpt2.W_E[mary] @ gpt2.W_V[9, 9] @ gpt2.W_O[9, 9] @ gpt2.W_U).topk(3).indices
    assert circuits.top_tokens("9.9", " Mary", k=3).axes["token"] == [
        gpt2.tokenizer.decode([token]) for token in raised
    ]
    corrupt = IOI.replace(", John", ", Mary")
    heads = interp.patch(gpt2, IOI, corrupt, at={"position": -1, "layer": 9}, by="head", **NAMES)
    edges = interp.patch_edges(gpt2, IOI, corrupt, ["9.9->logits", "8.6->9.9.q"], **NAMES)
    assert heads.values.argmin() == 9 and edges.values.max() < -0.2


@torch.no_grad()
def test_heads_neurons_and_tokens():
    gpt2 = load_gpt2()
    options = {"position": -1, **NAMES}
    heads = interp.dla_by_component(gpt2, IOI, **options)
    cache, (mary, john) = gpt2.run_with_cache(IOI)[1], map(gpt2.to_single_token, NAMES.values())
    written = cache["blocks.9.attn.hook_z"][:, -1, 9] @ gpt2.W_O[9, 9]
    usual = written @ (gpt2.W_U[:, mary] - gpt2.W_U[:, john]) / cache["ln_final.hook_scale"][0, -1]
    assert_close(heads["9.9"], usual, 1e-4)
    assert usual > 2
    assert heads.paths[heads.values.argmin()] == "10.7"
    neurons = interp.dla_by_component(gpt2, IOI, by="neuron", **options)
    assert len(neurons.paths) == 36_864 + 144 + 2
    assert_close(interp.dla_by_token(gpt2, IOI, **options).values.sum(), heads.total[0], 1e-3)
    assert_close(interp.flow_graph(gpt2, IOI, **NAMES)["9.9@14->logits@14"], heads["9.9"][0], 1e-3)
