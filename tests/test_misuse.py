"""Promises that hold for every tool."""

import subprocess
import sys

import pytest
import torch

import interp
from interp.errors import InputError, UnsupportedError
from tests.helpers import RunningMax, hook_count, random_model, random_toks

TASK, TOKS = RunningMax(), random_toks()
TOOLS = {
    "evaluate": lambda m, toks: interp.evaluate(m, TASK, data=toks),
    "predictions": lambda m, toks: interp.predictions(m, toks, TASK),
    "ov": lambda m, toks: interp.full_ov_circuits(m, toks),
    "qk": lambda m, toks: interp.full_qk_circuits(m, toks),
    "dla": lambda m, toks: interp.dla_by_path(m, toks),
    "scores": lambda m, toks: interp.attention_by_path(m, toks, "1.0"),
    "patterns": lambda m, toks: interp.attention_patterns(m, toks),
    "patch": lambda m, toks: interp.patch(m, toks, toks.flip(1), target=1, estimate=True),
    "ablate": lambda m, toks: interp.ablate(m, toks, method="zero"),
    "edges": lambda m, toks: interp.patch_edges(m, toks, toks.flip(1), target=1, estimate=True),
    "circuit": lambda m, toks: interp.find_circuit(m, TASK, size=len(toks), metric="loss"),
    "roles": lambda m, toks: interp.head_roles(m, TASK, size=len(toks)),
    "attack": lambda m, toks: interp.find_adversarial(m, TASK, budget=100),
    "verify": lambda m, toks: interp.verify(m, TASK, max_len=2, progress=False),
}
each_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)


@each_tool
def test_the_model_is_left_as_found_and_results_show_themselves(tool):
    model = random_model(dtype=torch.float32).train()
    model.add_hook("blocks.0.attn.hook_pattern", lambda x, hook: None)
    weights, flags, state = (
        [w.clone() for w in model.parameters()],
        repr(model.cfg),
        torch.get_rng_state(),
    )
    result = tool(model, TOKS)
    assert model.training and hook_count(model) == 1 and repr(model.cfg) == flags
    assert all(
        w.equal(old) and w.grad is None for w, old in zip(model.parameters(), weights, strict=True)
    )
    assert torch.get_rng_state().equal(state)
    assert len(result.to_frame()) and result.plot().data and len(repr(result)) < 4000
    assert result._repr_html_().startswith("<p")


@each_tool
def test_a_hook_that_raises(tool):
    def explode(x, hook):
        raise ZeroDivisionError

    model = random_model()
    model.add_hook("blocks.1.attn.hook_z", explode)
    with pytest.raises(ZeroDivisionError):
        tool(model, TOKS)
    assert hook_count(model) == 1 and torch.is_grad_enabled()


@each_tool
def test_nan_weights(tool):
    model = random_model()
    model.embed.W_E.data[:, 0] = torch.nan
    with pytest.raises(UnsupportedError, match="NaN"):
        tool(model, TOKS)


@each_tool
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_one_input(tool, dtype):
    result = tool(random_model(dtype=dtype), TOKS[:1])
    assert result.summary() and result.plot().layout.title.text


@each_tool
def test_a_name_in_place_of_a_model(tool):
    with pytest.raises(InputError, match="load_model"):
        tool("first-unique", TOKS)


CAPPED = """
import resource, time, psutil, torch, interp
model, search = interp.load_model("first-unique"), interp.load_model("propagator")
task, toks = interp.get_task("first-unique"), torch.zeros(1, 20, dtype=torch.long).expand(10**6, -1)
wide = interp.Question([(0, i) for i in range(1, 2000)], 0, 1).tokens().expand(50, -1)
requests = [
    lambda: task.sample(10**8),
    lambda: interp.dla_by_path(model, toks),
    lambda: interp.attention_by_path(model, toks, "1.0"),
    lambda: interp.attention_patterns(model, toks),
    lambda: interp.predictions(model, torch.cat([toks[:, :1] + 10, toks[:, 1:]], 1)),
    lambda: interp.find_circuit(model, size=10**5),
    lambda: interp.find_adversarial(model, budget=10**9),
    lambda: interp.verify(model, max_len=15),
    lambda: search(wide),
]
[getattr(interp, name) for name in interp.__all__]
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for request in requests:
    try:
        request()
    except interp.errors.TooLargeError:
        print("refused")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")
def test_large_requests_are_refused_under_a_memory_cap():
    run = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True)
    assert run.stdout.split() == ["refused"] * 9, run.stderr


def test_shapes_are_checked_in_these_tests():
    from jaxtyping import TypeCheckError

    from interp.models.scoring import answer_margin

    with pytest.raises(TypeCheckError, match="valid"):
        answer_margin(torch.zeros(2, 3), torch.ones(2, 1, dtype=torch.bool))
