"""Wherever attribution by path works, so does every other split, and it adds up to the logits."""

import random

import pytest
import torch

import interp
from interp.errors import UnsupportedError
from tests.architectures.configs import BUILDABLE
from tests.architectures.families import FAMILIES
from tests.architectures.hook_loops import GAP, Case, at, gap, run, works
from tests.architectures.table import build, prompts
from tests.architectures.test_random_models import HOOKS

NO_ONE_LAYER_OF_NEURONS = ("SoLU with its norm", "A mixture of experts", "Mixtral")


def adds_up(case, result):
    for row, (toks, _) in enumerate(case.pairs):
        own = run(case.model, toks)[0][0]
        summed = result.values.double().sum(0)[row]
        if "output" in result.axes:
            case.close(summed[: len(own)], own)
        else:
            case.close(summed, gap(own[None]))


def components(case):
    for by in ("layer", "neuron", "head"):
        adds_up(
            case, interp.dla_by_component(case.model, case.inputs[0], by=by, position=-1, **GAP)
        )
        adds_up(case, ours := interp.dla_by_component(case.model, case.inputs[0], by=by))
    toks = case.pairs[0][0]
    written = at(case.model, toks, "blocks.1.attn.hook_z")[:, :, 2] @ case.W_O(1, 2)
    case.close(ours["1.2"][0], case.linear(written, 1, "logits", case.scale(toks, "ln_final"))[0])


def lens(case):
    toks = case.pairs[0][0]
    stopped = {"blocks.1.hook_resid_post": at(case.model, toks, "blocks.0.hook_resid_post")}
    ours = interp.logit_by_layer(case.model, case.inputs[0]).at(layers=1, batch=0)
    case.close(ours, run(case.bare, toks, stopped)[0][0])


def tokens(case):
    forwards = interp.dla_by_token(case.model, case.inputs[0])
    backwards = interp.dla_by_token(case.model, case.inputs[0], position=-1, **GAP)
    adds_up(case, forwards)
    adds_up(case, backwards)
    last = forwards.values[:, 0, -1]
    case.close(backwards.values[:, 0], last[:, 1] - last[:, 2])
    graph = interp.flow_graph(case.model, case.clean[:1], **GAP)
    case.close(graph.total, gap(run(case.model, case.pairs[0][0])[0]))


def through_mlps(case):
    options = {"through_mlps": ["mlp0.3"], "position": -1, **GAP}
    adds_up(case, interp.dla_by_path(case.model, case.inputs[0], **options))


@pytest.mark.parametrize("name", [*BUILDABLE, *FAMILIES])
def test_every_architecture(name):
    model = build(name)
    case = Case(model, model, prompts(0), prompts(1))
    by_path = works(case, "`dla_by_path`")
    for check in (components, tokens, through_mlps):
        if by_path and (check is not through_mlps or name not in NO_ONE_LAYER_OF_NEURONS):
            check(case)
        else:
            with pytest.raises(UnsupportedError):
                check(case)
    if by_path:
        lens(case)


@pytest.mark.parametrize("index", range(len(HOOKS)))
def test_with_a_users_hook_they_are_right_or_refused(index):
    name = random.Random(index).choice(["Gated MLPs", "Parallel blocks", "RMSNorm"])
    model, bare = build(name), build(name)
    HOOKS[index](model)
    case = Case(model, bare, prompts(0), prompts(1))
    answered = []
    for check in (components, lens, tokens, through_mlps):
        try:
            check(case)
            answered.append(check)
        except UnsupportedError:
            pass
    if index in (0, 2, 3, 9, 10):  # At z, k, the pattern, the embeddings, or only looking.
        assert len(answered) == 4


@pytest.mark.parametrize("name", ["Gated MLPs", "Folded norms", "GPT-2", "Llama", "Phi"])
def test_the_site_pre(name):
    model = build(name)
    case, site = Case(model, model, prompts(0), prompts(1)), "blocks.0.mlp.hook_pre"
    ours = interp.patch(model, *case.inputs, "pre", by=("layer", "neuron"), **GAP)

    def one_neuron(clean, corrupt):
        new = at(model, corrupt, site)
        return {site: lambda x: torch.cat([x[..., :3], new[..., 3:4], x[..., 4:]], dim=-1)}

    case.close(ours["mlp0.3"], expected := case.mean_change(one_neuron))
    assert expected
