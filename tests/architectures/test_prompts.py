"""Prompts of unequal length, in every form, give what each prompt gives alone."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import interp
from interp.errors import InputError
from interp.models.family import family_of
from tests.architectures.configs import configured
from tests.architectures.hook_loops import at, put, run
from tests.helpers import assert_close

CLEAN = ["a b c", "d e f g h", "b a", "c c d e f", "h g f", "a d", "e f g h a b"]
CORRUPT = ["a c c", "d f f g a", "b d", "c e d e b", "a g c", "c d", "e f h h b b"]
TARGET, VERSUS = list("abcdefg"), list("hgfabcd")
NAMES = {"target": TARGET, "versus": VERSUS}


def with_tokenizer(config=(), side="right", pad="<s>"):
    words = ["<s>", "<pad>", *"abcdefghijklmnopqrstu"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<s>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    model = configured(dict(config), torch.float64)
    model.tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<s>", pad_token=pad, padding_side=side
    )
    model.cfg.tokenizer_prepends_bos = False
    return model


def tokenized(model, texts, **options):
    return model.tokenizer([f"<s> {text}" for text in texts], **options)


FORMS = {
    "strings": lambda model, texts: texts,
    "an array of strings": lambda model, texts: np.array(texts),
    "padded ids": lambda model, texts: model.to_tokens(texts),
    "padded lists": lambda model, texts: model.to_tokens(texts).tolist(),
    "tensors": lambda model, texts: [model.to_tokens(text)[0] for text in texts],
    "tokenizer": lambda model, texts: tokenized(model, texts, padding=True, return_tensors="pt"),
    "tokenizer's lists": tokenized,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("side", "pad"), [("right", "<s>"), ("left", "<s>"), ("left", "<pad>")])
def test_every_form(form, side, pad):
    model, name = with_tokenizer(side=side, pad=pad), "blocks.0.attn.hook_z"
    gaps, changes = [], []
    for texts, *words in zip(zip(CLEAN, CORRUPT, strict=True), TARGET, VERSUS, strict=True):
        (clean, corrupt), ids = (
            map(model.to_tokens, texts),
            model.tokenizer.convert_tokens_to_ids(words),
        )
        edits = {name: put((0, -1, 2), at(model, corrupt, name))}
        before, after = (run(model, clean, e)[0][0, -1, ids] for e in ({}, edits))
        gaps.append(before[0] - before[1])
        changes.append(after[0] - after[1] - gaps[-1])
    clean, corrupt = (FORMS[form](model, texts) for texts in (CLEAN, CORRUPT))
    dla = interp.dla_by_path(model, clean, position=-1, **NAMES)
    assert_close(dla.values.sum(0), torch.stack(gaps))
    effects = interp.patch(model, clean, corrupt, at={"position": -1}, **NAMES)
    assert_close(effects.baseline, torch.stack(gaps).mean())
    assert_close(effects.at(layer=0, head=2), torch.stack(changes).mean())


@pytest.mark.parametrize("config", [{}, {"attention_dir": "bidirectional"}], ids=str)
@pytest.mark.parametrize(
    ("tool", "options"),
    [
        (interp.patch, {"metric": "kl"}),
        (interp.patch, {"site": "k", "target": "a", "denoise": True, "position": 1}),
        (
            interp.patch,
            {"target": "a", "estimate": True, "by": "position", "at": {"position": [1, -1]}},
        ),
        (interp.patch, {"site": "pattern", "target": "a", "at": {"key": -1}}),
        (interp.patch, {"metric": lambda logits: logits[:, 3].square(), "position": -1}),
        (interp.patch_edges, {"target": "a", "estimate": True}),
        (interp.patch_edges, {"metric": lambda logits: logits[:, 3].square(), "position": -2}),
        (interp.patch_path, {"paths": "embed->0.1.v->1.0.k->logits", "target": "a"}),
    ],
)
def test_an_effect_is_the_mean_of_each_prompts_own(config, tool, options):
    model = with_tokenizer(config)
    alone = [tool(model, *pair, **options).values for pair in zip(CLEAN, CORRUPT, strict=True)]
    assert_close(tool(model, CLEAN, CORRUPT, **options).values, torch.stack(alone).mean(0))


def test_a_position_that_only_some_prompts_reach():
    model, options = with_tokenizer(), {"site": "resid_pre", "by": "position", "target": "a"}
    together = interp.patch(model, CLEAN, CORRUPT, **options)
    longest = interp.patch(model, CLEAN[-1], CORRUPT[-1], **options)
    assert_close(together[6], longest[6] / len(CLEAN))


def test_your_metric_sees_the_prompts_in_their_order():
    model = with_tokenizer()
    ids = model.tokenizer.convert_tokens_to_ids(TARGET)
    own = interp.patch(model, CLEAN, CORRUPT, position=-1, metric=lambda x: x[range(7), ids])
    assert_close(own.values, interp.patch(model, CLEAN, CORRUPT, target=TARGET).values)
    with pytest.raises(InputError, match="Pass position=-1"):
        interp.patch(model, CLEAN, CORRUPT, metric=lambda logits: logits[:, -1, 0])


def test_a_position_and_targets_for_each_prompt():
    model, positions = with_tokenizer(side="left"), [1, -2, 0, 4, -1, 2, 5]
    dla = interp.dla_by_path(model, CLEAN, position=positions)
    logits = [model(text)[0] for text in CLEAN]
    assert_close(dla.total, torch.stack([x[p] for x, p in zip(logits, positions, strict=True)]))
    padded, lists = model.to_tokens(CLEAN), [model.to_tokens(text)[0].tolist() for text in CLEAN]
    for inputs in (padded, lists):
        own = interp.dla_by_path(model, inputs, target=inputs)
        for row, toks in enumerate(lists):
            assert_close(own.total[row, : len(toks)], logits[row][range(len(toks)), toks])
    with pytest.raises(InputError, match="Position 3 is outside input 2, of 3 tokens"):
        interp.dla_by_path(model, CLEAN, position=3)
    with pytest.raises(InputError, match="one for each of the 7 inputs"):
        interp.dla_by_path(model, CLEAN, position=[1, 2])


def test_means_leave_out_the_padding():
    model = with_tokenizer()
    alone = [interp.dla_by_path(model, text, target="a").values[:, 0] for text in CLEAN]
    last = torch.stack([terms[:, -1] for terms in alone], 1)
    for given in (True, CLEAN):
        centred = interp.dla_by_path(model, CLEAN, target="a", position=-1, subtract_mean=given)
        assert_close(centred.values, last - last.mean(1, keepdim=True))
    fifth = torch.stack([terms[:, 4] for terms in alone if terms.shape[1] > 4], 1)
    centred = interp.dla_by_path(model, CLEAN, target="a", subtract_mean=True)
    assert_close(centred.values[:, 1, 4], alone[1][:, 4] - fifth.mean(1))
    means = interp.dla_by_path(model, CLEAN, target="a").measures()
    assert_close([*means.values()], torch.cat(alone, 1).mean(1), 1e-6)
    scales = torch.cat([interp.norm_scales(model, text).values[:, 0, 1:] for text in CLEAN], 1)
    assert_close(interp.norm_scales(model, CLEAN).mean, scales.mean(1))


def test_resampling_draws_a_prompt_of_the_same_length():
    model, options = with_tokenizer(), {"target": "a"}
    swapped = [CLEAN[i] for i in (4, 3, 5, 1, 0, 2)]
    ablated = interp.ablate(model, CLEAN[:6], method="resample", **options)
    assert_close(ablated.values, interp.patch(model, CLEAN[:6], swapped, **options).values)
    with pytest.raises(InputError, match="input 6 needs others of its 7 tokens"):
        interp.ablate(model, CLEAN, method="resample", **options)


def test_a_mask_is_authoritative():
    model = with_tokenizer(side="left")
    ids = torch.tensor([[0, 0, 5, 0], [4, 3, 9, 2]])
    masked = {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 1, 1], [0, 1, 0, 1]])}
    total = interp.dla_by_path(model, masked, position=-1).total
    assert_close(total[0], model(ids[:1], attention_mask=torch.ones(1, 4, dtype=torch.long))[0, -1])
    assert_close(total[1], model(torch.tensor([[3, 2]]))[0, -1])


def test_padding_in_bare_ids():
    def read(model, rows):
        return [toks.tolist() for toks in family_of(model).read(torch.tensor(rows))]

    model = with_tokenizer()
    assert read(model, [[0, 0, 4, 0, 5, 0], [0] * 6]) == [[0, 4, 0, 5], [0]]
    model.cfg.default_prepend_bos = False
    assert read(model, [[0, 0, 4], [3, 4, 5]]) == [[4], [3, 4, 5]]
    assert family_of(model).read([[0, 0, 4], [3, 4, 5]]).lengths.tolist() == [1, 3]
    assert read(model, [[0, 0, 4], [0, 4, 5]]) == [[0, 4], [0, 4, 5]]
    with pytest.raises(InputError, match="unclear whether the prompts have a BOS"):
        read(model, [[0, 0, 4], [0, 0, 5]])
    model = with_tokenizer(pad="<pad>")
    assert read(model, [[1, 0, 0, 4, 1]]) == [[0, 0, 4]]
    with pytest.raises(InputError, match="Input 1 is empty"):
        read(model, [[0, 4], [1, 1]])


def test_a_tasks_own_padding_is_unchanged(question):
    model = interp.load_model("search-transformer")
    toks = interp.record_of(model).task.encode(question)
    model.tokenizer = with_tokenizer().tokenizer
    model.tokenizer.add_special_tokens({"additional_special_tokens": [f"<{i}>" for i in range(20)]})
    model.tokenizer.pad_token_id = int(toks[0, 0])
    assert family_of(model).read(toks).toks.equal(toks)


def test_an_unequal_pair_is_named():
    model, corrupt = with_tokenizer(), [*CORRUPT[:5], "c d e", CORRUPT[6]]
    for form in ("strings", "padded ids"):
        with pytest.raises(
            InputError, match=r"pair 5 has 3 and 4 tokens: '<s> a d' and '<s> c d e'"
        ):
            interp.patch(model, FORMS[form](model, CLEAN), FORMS[form](model, corrupt))


def test_results_on_unequal_prompts_show_themselves():
    model = with_tokenizer()
    assert interp.attention_patterns(model, CLEAN).plot(batch=2).data[0].z.shape == (3, 3)
    assert interp.dla_by_path(model, CLEAN, target="a").plot(batch=2).data[0].z.shape[1] == 3
    assert interp.attention_by_path(model, CLEAN, "1.0").strength().values.isfinite().all()
    assert (
        '"tokens": [["\\u003cs\\u003e", "a", "b", "c"], ['
        in interp.show_attention(model, CLEAN).html
    )


def test_a_tasks_texts_of_unequal_length(model):
    texts = ["?abac", "?jj", "?abcabc", "?dd"]
    found, alone = interp.predictions(model, texts), [interp.predictions(model, x) for x in texts]
    for row, one in enumerate(alone):
        assert_close(found.values[row, : len(texts[row])], one.values[0], 1e-5)
    assert found.plot(batch=1).data[0].z.shape[1] == 3
    assert interp.evaluate(model, data=texts).groups["n"].tolist() == [4, 4, 4, 2, 2, 1, 1]
    margins = [interp.ablate(model, text, method="zero").values for text in texts]
    assert_close(interp.ablate(model, texts, method="zero").values, sum(margins) / 4, 1e-5)
    assert interp.find_adversarial(model, budget=200, start=texts).evaluations <= 200
