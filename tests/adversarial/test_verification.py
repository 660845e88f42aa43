import io
import itertools
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

import interp
from interp.adversarial.enumeration import Enumerator
from interp.errors import InputError, TooLargeError, UnsupportedError
from tests.helpers import (
    RunningMax,
    each_variant,
    hooked_transformer,
    needs_hooked_transformer,
    random_model,
)

ARENA = {1: 0, 2: 0, 3: 0, 4: 3, 5: 67, 6: 962, 7: 14_159}


class Parity(RunningMax):
    outputs = "eox"

    def label(self, toks):
        return toks.cumsum(1) % 2


def brute_force(model, task, max_len):
    counts = {}
    for length in range(1, max_len + 1):
        toks = torch.tensor(
            [[*task.prefix, *x] for x in itertools.product(task.alphabet, repeat=length)]
        )
        wrong = model(toks).argmax(-1) != task.label(toks)
        counts[length] = int(
            (wrong[:, -1] if model.cfg.attention_dir == "causal" else wrong.any(1)).sum()
        )
    return counts


def verify(*args, **options):
    return interp.verify(*args, progress=False, **options)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("interp.adversarial.shards.SHARD_INPUTS", 100)
    monkeypatch.setattr("interp.limits.CHUNK_ELEMENTS", 2000)


@each_variant
def test_counts_match_brute_force(variant, small_shards):
    model, task = (
        random_model(variant, torch.float32),
        Parity() if variant == "classifier" else RunningMax(),
    )
    assert verify(model, task, max_len=3).failures_by_length == brute_force(model, task, 3)


def test_a_prefix_and_a_mask(small_shards):
    task = interp.get_task("first-unique", letters="abcdef", seq_len=6)
    model = random_model(masks=[interp.Mask("no-self-attention", 0)])
    proof = verify(model, task, max_len=4)
    assert proof.failures_by_length == brute_force(model, task, 4)
    assert proof.lengths["inputs"].tolist() == [6, 36, 216, 1296]
    assert proof.smallest_margin == pytest.approx(proof.worst.margin)


def test_the_fast_pass_steps_aside_for_hooks():
    model, task = random_model(), RunningMax()
    before = verify(model, task, max_len=3).failures_by_length
    model.add_perma_hook("blocks.1.attn.hook_z", lambda z, hook: -3 * z)
    assert (
        verify(model, task, max_len=3).failures_by_length == brute_force(model, task, 3) != before
    )


@needs_hooked_transformer
@pytest.mark.parametrize(
    "config", [{"output_logits_soft_cap": 2.0}, {"act_fn": "solu_ln"}, {"gated_mlp": True}]
)
def test_other_architectures(config):
    model = hooked_transformer(**config)
    assert verify(model, RunningMax(), max_len=3).failures_by_length == brute_force(
        model, RunningMax(), 3
    )


def test_near_ties_are_settled_in_float64():
    class Zero(RunningMax):
        def label(self, toks):
            return toks * 0

    model = random_model(dtype=torch.float32)
    with torch.no_grad():  # Output 0 wins by a bias that float32 rounds away.
        model.unembed.W_U.copy_(100 * model.unembed.W_U[:, :1].clone())
        model.unembed.b_U.copy_(torch.eye(7)[0] * 1e-9)
    proof = verify(model, Zero(), max_len=2)
    assert proof.failures_by_length == {1: 0, 2: 0} and proof.lengths["near_ties"].tolist() == [
        7,
        49,
    ]


def test_arenas_counts(arena):
    proof = verify(arena, max_len=7)
    assert proof.failures_by_length == ARENA
    assert (proof.shortest.text, proof.shortest.predicted) == ("?jjeb", "b")


@pytest.mark.parametrize("kind", ["threads", "processes", "dask"])
def test_executors_give_the_same_counts(kind, small_shards):
    model, task = random_model(), interp.get_task("first-unique", letters="abcdef", seq_len=6)
    if kind == "dask":
        distributed = pytest.importorskip("distributed")
        pool = distributed.Client(
            n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
        )
    elif kind == "threads":
        pool = ThreadPoolExecutor(3)
    else:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with pool:
        proof = verify(
            model, task, max_len=4, executor=pool.get_executor() if kind == "dask" else pool
        )
    assert proof.failures_by_length == brute_force(model, task, 4)


def test_with_a_fast_pass_workers_are_not_sent_the_model(model):
    sent = set()

    class Watching(pickle.Pickler):
        def persistent_id(self, part):
            sent.add(type(part))

    class Pool(ThreadPoolExecutor):
        def submit(self, *work):
            Watching(io.BytesIO()).dump(work)
            return super().submit(*work)

    with Pool(1) as pool:
        verify(model, max_len=2, executor=pool)
    assert Enumerator in sent and not any(issubclass(kind, torch.nn.Module) for kind in sent)


def test_an_interrupted_run_resumes(tmp_path, small_shards, monkeypatch):
    model, task, file = random_model(), RunningMax(), tmp_path / "progress.json"
    run, stems = Enumerator.__call__, []

    def watched(self, stem, lengths):
        if stem == (3, 3) and stem not in stems:
            stems[:] = [stem]
            raise KeyboardInterrupt
        stems.append(stem)
        return run(self, stem, lengths)

    monkeypatch.setattr(Enumerator, "__call__", watched)
    with pytest.raises(KeyboardInterrupt):
        verify(model, task, max_len=4, resume=file)
    assert verify(model, task, max_len=4, resume=file).failures_by_length == brute_force(
        model, task, 4
    )
    assert (3, 2) not in stems and (3, 4) in stems
    with pytest.raises(InputError, match="another model"):
        verify(random_model(seed=1), task, max_len=4, resume=file)


def test_the_cost_comes_first(model, capsys):
    interp.verify(model, max_len=3)
    assert "1,110 inputs, about" in capsys.readouterr().err


def test_refusals(model, propagator):
    for max_len, error, cause in [
        (0, InputError, "max_len must"),
        (11, TooLargeError, "hours"),
        (19, TooLargeError, "Lower it"),
        (20, InputError, "room"),
    ]:
        with pytest.raises(error, match=cause):
            verify(model, max_len=max_len)
    with pytest.raises(UnsupportedError, match="cannot be listed"):
        verify(propagator, max_len=3)
