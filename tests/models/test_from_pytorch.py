"""Models written without TransformerLens are converted exactly, or refused with the cause."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import interp
from interp.errors import InputError, UnsupportedError

VOCAB, WIDTH, HEADS, LENGTH = 11, 16, 4, 20
SIDE_BY_SIDE = "(head d_head) d_model"


def made(kind, *args, **options):
    """With every weight random, so that a lost bias or gain shows."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = kind(*args, **options)
        for parameter in module.parameters():
            nn.init.normal_(parameter, std=0.4)
    return module


def by_head(x, d_head=WIDTH // HEADS):
    return x.unflatten(-1, (-1, d_head)).transpose(1, 2)


def joined(z):
    return z.transpose(1, 2).flatten(2)


class Encoder(nn.Module):
    """PyTorch's own layers, with dropout and a long buffer of sinusoids."""

    def __init__(self, norm_first=True, final_norm=True, scale=1):
        super().__init__()
        layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 24, activation="gelu", batch_first=True, norm_first=norm_first
        )
        norm = nn.LayerNorm(WIDTH) if final_norm else None
        self.body = nn.TransformerEncoder(layer, 2, norm, enable_nested_tensor=False)
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        angles = torch.arange(40)[:, None] / 100 ** torch.linspace(0, 1, WIDTH // 2)
        waves = torch.cat([angles.sin(), angles.cos()], -1)
        self.register_buffer("waves", waves[None], persistent=False)
        self.scale = scale

    def forward(self, toks):
        x = self.embed(toks) * self.scale + self.waves[:, : toks.shape[1]]
        return self.head(self.body(x))


ENCODER = {
    "embed.W_E": "embed.weight",
    "pos_embed.W_pos": ("waves", "1 pos d_model"),
    "blocks.{layer}.ln1.w": "body.layers.{layer}.norm1.weight",
    "blocks.{layer}.attn.W_QKV": (
        "body.layers.{layer}.self_attn.in_proj_weight",
        "(qkv head d_head) d_model",
    ),
    "blocks.{layer}.attn.W_O": (
        "body.layers.{layer}.self_attn.out_proj.weight",
        "d_model (head d_head)",
    ),
    "blocks.{layer}.ln2.w": "body.layers.{layer}.norm2.weight",
    "blocks.{layer}.mlp.W_in": ("body.layers.{layer}.linear1.weight", "d_mlp d_model"),
    "blocks.{layer}.mlp.W_out": ("body.layers.{layer}.linear2.weight", "d_model d_mlp"),
    "ln_final.w": "body.norm.weight",
    "unembed.W_U": ("head.weight", "d_vocab d_model"),
}
ENCODER_FIELDS = {"n_heads": HEADS, "act_fn": "gelu", "attention_dir": "bidirectional"}


class Gpt(nn.Module):
    """In nanoGPT's style: tied embeddings, and a tuple with the last position's logits."""

    def __init__(self, bias=True, post_norm=False):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.h = nn.ModuleList(
            nn.ModuleDict(
                {
                    "ln_1": nn.LayerNorm(WIDTH, bias=bias),
                    "c_attn": nn.Linear(WIDTH, 3 * WIDTH, bias),
                    "c_proj": nn.Linear(WIDTH, WIDTH, bias),
                    "ln_2": nn.LayerNorm(WIDTH, bias=bias),
                    "mlp": nn.Sequential(
                        nn.Linear(WIDTH, 32, bias), nn.GELU("tanh"), nn.Linear(32, WIDTH, bias)
                    ),
                }
            )
            for _ in range(2)
        )
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH, bias=bias), nn.Linear(WIDTH, VOCAB, False)
        self.lm_head.weight = self.wte.weight
        self.post_norm = post_norm

    def attend(self, block, x):
        q, k, v = map(by_head, block.c_attn(x).chunk(3, -1))
        return block.c_proj(joined(F.scaled_dot_product_attention(q, k, v, is_causal=True)))

    def forward(self, toks):
        x = self.wte(toks) + self.wpe.weight[: toks.shape[1]]
        for block in self.h:
            if self.post_norm:
                x = block.ln_1(x + self.attend(block, x))
                x = block.ln_2(x + block.mlp(x))
            else:
                x = x + self.attend(block, block.ln_1(x))
                x = x + block.mlp(block.ln_2(x))
        return self.lm_head(self.ln_f(x[:, -1:])), None


GPT = {
    "embed.W_E": "wte.weight",
    "pos_embed.W_pos": "wpe.weight",
    "blocks.{layer}.ln1.w": "h.{layer}.ln_1.weight",
    "blocks.{layer}.attn.W_QKV": ("h.{layer}.c_attn.weight", "(qkv head d_head) d_model"),
    "blocks.{layer}.attn.W_O": ("h.{layer}.c_proj.weight", "d_model (head d_head)"),
    "blocks.{layer}.ln2.w": "h.{layer}.ln_2.weight",
    "blocks.{layer}.mlp.W_in": ("h.{layer}.mlp.0.weight", "d_mlp d_model"),
    "blocks.{layer}.mlp.W_out": ("h.{layer}.mlp.2.weight", "d_model d_mlp"),
    "ln_final.w": "ln_f.weight",
    "unembed.W_U": ("wte.weight", "d_vocab d_model"),
}
GPT_FIELDS = {"n_heads": HEADS, "act_fn": "gelu_new"}


class Llama(nn.Module):
    """RMSNorm, rotary positions as complex numbers, gated MLPs, and two key heads."""

    def __init__(self, gate_bias=False):
        super().__init__()
        sizes = {"q": (WIDTH, WIDTH), "k": (WIDTH, 8), "v": (WIDTH, 8), "o": (WIDTH, WIDTH)}
        sizes |= {"gate": (WIDTH, 24), "up": (WIDTH, 24), "down": (24, WIDTH)}
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {name: nn.Linear(*size, gate_bias) for name, size in sizes.items()}
                | {name: nn.RMSNorm(WIDTH, 1e-5) for name in ("first", "second")}
            )
            for _ in range(2)
        )
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, False)
        self.norm = nn.RMSNorm(WIDTH, 1e-5)

    def turned(self, x):
        angles = torch.arange(x.shape[2])[:, None] * torch.tensor([1, 0.01], dtype=x.dtype)
        pairs = torch.view_as_complex(x.unflatten(-1, (2, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

    def forward(self, toks):
        x = self.embed(toks)
        for layer in self.layers:
            q, k, v = (by_head(layer[side](layer.first(x))) for side in "qkv")
            z = F.scaled_dot_product_attention(
                self.turned(q), self.turned(k), v, is_causal=True, enable_gqa=True
            )
            x = x + layer.o(joined(z))
            read = layer.second(x)
            x = x + layer.down(F.silu(layer.gate(read)) * layer.up(read))
        return self.head(self.norm(x))


LLAMA = {
    "embed.W_E": "embed.weight",
    "blocks.{layer}.ln1.w": "layers.{layer}.first.weight",
    "blocks.{layer}.attn.W_Q": ("layers.{layer}.q.weight", SIDE_BY_SIDE),
    "blocks.{layer}.attn.W_K": ("layers.{layer}.k.weight", SIDE_BY_SIDE),
    "blocks.{layer}.attn.W_V": ("layers.{layer}.v.weight", SIDE_BY_SIDE),
    "blocks.{layer}.attn.W_O": ("layers.{layer}.o.weight", "d_model (head d_head)"),
    "blocks.{layer}.ln2.w": "layers.{layer}.second.weight",
    "blocks.{layer}.mlp.W_gate": ("layers.{layer}.gate.weight", "d_mlp d_model"),
    "blocks.{layer}.mlp.W_in": ("layers.{layer}.up.weight", "d_mlp d_model"),
    "blocks.{layer}.mlp.W_out": ("layers.{layer}.down.weight", "d_model d_mlp"),
    "ln_final.w": "norm.weight",
    "unembed.W_U": ("head.weight", "d_vocab d_model"),
}
LLAMA_FIELDS = {
    "n_heads": HEADS,
    "n_ctx": LENGTH,
    "act_fn": "silu",
    "normalization_type": "RMS",
    "positional_embedding_type": "rotary",
    "rotary_adjacent_pairs": True,
}


class Grokker(nn.Module):
    """One layer of einsums with no norm. It reads exactly three tokens, and answers once."""

    def __init__(self, outputs=VOCAB - 1):
        super().__init__()
        shapes = {"E": (WIDTH, VOCAB), "P": (3, WIDTH), "U": (WIDTH, outputs)}
        shapes |= dict.fromkeys("QKV", (2, 5, WIDTH)) | {"O": (WIDTH, 10)}
        shapes |= {"up": (24, WIDTH), "shift": (24,), "down": (WIDTH, 24)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))

    def forward(self, toks):
        x = self.E.T[toks] + self.P
        q, k, v = (torch.einsum("ihd,bpd->biph", w, x) for w in (self.Q, self.K, self.V))
        scores = torch.einsum("biqh,bikh->biqk", q, k) / math.sqrt(5)
        pattern = (scores - 1e10 * torch.ones(3, 3).triu(1)).softmax(-1)
        x = x + torch.einsum("biqk,bikh->bqih", pattern, v).flatten(2) @ self.O.T
        x = x + (x @ self.up.T + self.shift).relu() @ self.down.T
        return x[:, -1] @ self.U


GROKKER = {
    "embed.W_E": ("E", "d_model d_vocab"),
    "pos_embed.W_pos": "P",
    **{f"blocks.0.attn.W_{side}": (side, "head d_head d_model") for side in "QKV"},
    "blocks.0.attn.W_O": ("O", "d_model (head d_head)"),
    "blocks.0.mlp.W_in": ("up", "d_mlp d_model"),
    "blocks.0.mlp.b_in": "shift",
    "blocks.0.mlp.W_out": ("down", "d_model d_mlp"),
    "unembed.W_U": "U",
}


class SeparateHeads(nn.Module):
    """A module for each head, no positions, scores over √d_model, and log-probabilities."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(
            nn.ModuleDict({side: nn.Linear(WIDTH, 2) for side in "qkv"}) for _ in range(11)
        )
        self.embed, self.mix = nn.Embedding(VOCAB, WIDTH), nn.Linear(22, WIDTH)
        self.out = nn.Linear(WIDTH, VOCAB)

    def forward(self, toks):
        x = self.embed(toks)
        options = {"is_causal": True, "scale": WIDTH**-0.5}
        z = [F.scaled_dot_product_attention(h.q(x), h.k(x), h.v(x), **options) for h in self.heads]
        return self.out(x + self.mix(torch.cat(z, -1))).log_softmax(-1)


SEPARATE = {
    "embed.W_E": "embed.weight",
    "blocks.0.attn.W_Q": ("heads.{head}.q.weight", "d_head d_model"),
    "blocks.0.attn.W_K": ("heads.{head}.k.weight", "d_head d_model"),
    "blocks.0.attn.W_V": ("heads.{head}.v.weight", "d_head d_model"),
    "blocks.0.attn.W_O": ("mix.weight", "d_model (head d_head)"),
    "unembed.W_U": ("out.weight", "d_vocab d_model"),
}

CASES = {
    "encoder": (lambda: made(Encoder), ENCODER, ENCODER_FIELDS),
    "gpt": (lambda: made(Gpt), GPT, GPT_FIELDS),
    "gpt with no biases": (lambda: made(Gpt, bias=False), GPT, GPT_FIELDS),
    "llama": (lambda: made(Llama), LLAMA, LLAMA_FIELDS),
    "grokker": (lambda: made(Grokker), GROKKER, {"normalization_type": None}),
    "separate heads": (
        lambda: made(SeparateHeads),
        SEPARATE,
        {"normalization_type": None, "n_ctx": 6, "attn_scale": 4.0},
    ),
}


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


def assert_same_answers(model, module, within=1e-4):
    toks = torch.randint(VOCAB, (5, model.cfg.n_ctx), generator=torch.Generator().manual_seed(7))
    theirs = module.eval()(toks)
    theirs = theirs[0] if isinstance(theirs, tuple) else theirs
    theirs = theirs.reshape(5, -1, theirs.shape[-1])
    ours = model(toks)[:, -theirs.shape[1] :]
    torch.testing.assert_close(ours.log_softmax(-1), theirs.log_softmax(-1), atol=within, rtol=0)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-4), (torch.float64, 1e-5)])
def test_a_model_is_converted_and_saved(case, dtype, within, tmp_path):
    make, names, fields = CASES[case]
    module = make().to(dtype)
    model = interp.from_pytorch(module, names, **fields)
    assert_same_answers(model, module, within)
    saved = interp.save_model(model, tmp_path / "model.safetensors")
    assert_same_answers(interp.load_model(saved, fold=False), module, within)


def test_the_tools_use_the_recorded_task():
    module = made(Llama)
    model = interp.from_pytorch(
        module, LLAMA, config=without(LLAMA_FIELDS, "n_ctx"), task="first-unique"
    )
    assert interp.record_of(model).task.name == "first-unique"
    assert (model.cfg.n_ctx, model.cfg.n_key_value_heads) == (20, 2)
    assert interp.dla_by_path(model, "?abac").values.abs().max() > 0
    assert interp.patch(model, "?abac", "?abab", "z").values.abs().max() > 0


def test_the_module_is_left_as_found_also_after_a_refusal():
    module = made(Encoder)
    module.head.eval()
    module.head.bias.grad = torch.ones(VOCAB)
    before = copy.deepcopy(module)
    random_state = torch.get_rng_state()

    model = interp.from_pytorch(module, ENCODER, **ENCODER_FIELDS)
    with pytest.raises(InputError, match="ZeroDivisionError"):
        interp.from_pytorch(module, ENCODER, forward=lambda toks: 1 / 0, **ENCODER_FIELDS)
    for parameter in model.parameters():
        parameter.detach().zero_()

    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(module.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert [name for name, p in module.named_parameters() if p.grad is not None] == ["head.bias"]
    assert torch.get_rng_state().equal(random_state)


def test_a_state_dict_can_take_in_a_factor_and_n_ctx_cuts_the_table():
    module = made(Encoder, scale=4)
    with pytest.raises(UnsupportedError, match="times √d_model"):
        interp.from_pytorch(module, ENCODER, n_ctx=4, **ENCODER_FIELDS)
    state = module.state_dict() | {"waves": module.waves, "embed.weight": 4 * module.embed.weight}
    model = interp.from_pytorch(state, ENCODER, forward=module, n_ctx=4, **ENCODER_FIELDS)
    assert model.cfg.n_ctx == 4
    assert_same_answers(model, module)


def test_a_state_dict_may_list_a_tied_weight_twice():
    module = made(Gpt)
    model = interp.from_pytorch(module.state_dict(), GPT, forward=lambda x: module(x), **GPT_FIELDS)
    assert_same_answers(model, module)


@pytest.mark.parametrize(
    ("case", "forgotten"),
    [
        ("encoder", ["act_fn", "attention_dir"]),
        ("gpt", ["act_fn"]),
        ("llama", ["normalization_type"]),
        ("llama", ["positional_embedding_type", "rotary_adjacent_pairs"]),
        ("separate heads", ["attn_scale"]),
    ],
)
def test_forgotten_fields_are_found(case, forgotten):
    make, names, fields = CASES[case]
    with pytest.raises(UnsupportedError, match="It agrees if you pass") as refusal:
        interp.from_pytorch(make(), names, **without(fields, *forgotten))
    advice = str(refusal.value).split("if you pass ")[1].removesuffix(".")
    assert set(advice.split(", ")) == {f"{name}={fields[name]!r}" for name in forgotten}


@pytest.mark.parametrize("length", [2, LENGTH])
def test_a_difference_at_one_length_is_found(length):
    module = made(Gpt)

    def forward(toks):
        return module(toks)[0] * (1.002 if toks.shape[1] == length else 1)

    with pytest.raises(UnsupportedError, match=f"on inputs of {length} tokens"):
        interp.from_pytorch(module, GPT, forward=forward, **GPT_FIELDS)


def test_rounding_that_sharp_attention_magnifies_is_not_a_difference():
    module = made(Encoder)
    for layer in module.body.layers:
        layer.self_attn.in_proj_weight.data[: 2 * WIDTH] *= 40
    assert_same_answers(interp.from_pytorch(module, ENCODER, **ENCODER_FIELDS), module, 1e-2)


def test_a_model_with_one_output_is_really_checked():
    module = made(Grokker, outputs=1)
    interp.from_pytorch(module, GROKKER, normalization_type=None)
    with pytest.raises(UnsupportedError, match="differs"):
        interp.from_pytorch(
            module, GROKKER, forward=lambda toks: module(toks) + 1, normalization_type=None
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embed.W_e": "wte.weight"}, "Did you mean 'embed.W_E'"),
        ({"ln_final.w": "lnf.weight"}, "Did you mean 'ln_f.weight'"),
        ({"blocks.{layer}.ln1.w": "h.{layer}.ln1.weight"}, r"Did you mean 'h.\d.ln_1.weight'"),
        ({"blocks.{layer}.ln1.w": "h.0.ln_1.weight"}, "in both"),
        ({"blocks.0.ln1.w": "h.0.ln_1.weight"}, "twice"),
        ({"blocks.{layer}.attn.W_Q": ("h.{layer}.c_proj.weight", SIDE_BY_SIDE)}, "twice"),
        ({"blocks.{layer}.mlp.W_in": "h.{layer}.mlp.0.weight"}, r"0.weight' has shape \[32, 16\]"),
        ({"unembed.W_U": ("wte.weight", "out in")}, "must name each of the axes"),
        ({"ln_final.w": torch.ones(WIDTH)}, "Expected a name"),
        ({"pos_embed.W_pos": None}, "not mapped: wpe.weight. "),
        ({"embed.W_E": None}, "which tensor is embed.W_E"),
        ({"unembed.W_U": None}, "which tensor is unembed.W_U"),
    ],
)
def test_a_wrong_mapping_is_named(changes, message):
    names = {ours: theirs for ours, theirs in (GPT | changes).items() if theirs is not None}
    with pytest.raises(InputError, match=message):
        interp.from_pytorch(made(Gpt), names, **GPT_FIELDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass n_heads"),
        ({"n_heads": 3}, "does not fit"),
        ({"n_head": 4}, "Did you mean 'n_heads'"),
        ({"n_heads": 4, "d_model": 8}, "d_model=16, not 8"),
        ({"n_heads": 4, "dtype": "float64"}, "keeps the dtype"),
        ({"n_heads": 4, "n_ctx": 5, "task": "first-unique"}, "do not match"),
        ({"n_heads": 4, "forward": lambda toks: {"out": toks}}, "got dict"),
        ({"n_heads": 4, "forward": lambda toks: toks}, "logits of shape"),
        ({"n_heads": 4, "forward": lambda toks: torch.rand(len(toks), VOCAB)}, "dropout"),
        ({"n_heads": 4, "forward": lambda toks: torch.zeros(len(toks), VOCAB) / 0}, "NaN"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(InputError, match=message):
        interp.from_pytorch(made(Gpt), GPT, **options)


def test_a_state_dict_needs_a_forward_function():
    with pytest.raises(InputError, match="pass forward="):
        interp.from_pytorch(made(Gpt).state_dict(), GPT, **GPT_FIELDS)


def test_a_layout_in_the_wrong_order_is_refused():
    names = GPT | {"blocks.{layer}.attn.W_O": ("h.{layer}.c_proj.weight", SIDE_BY_SIDE)}
    with pytest.raises(UnsupportedError, match="needs transposing"):
        interp.from_pytorch(made(Gpt), names, **GPT_FIELDS)


def test_what_cannot_be_expressed_is_refused():
    with pytest.raises(UnsupportedError, match="norm_first=False"):
        interp.from_pytorch(made(Encoder, norm_first=False), ENCODER, **ENCODER_FIELDS)
    with pytest.raises(UnsupportedError, match="post-norm"):
        interp.from_pytorch(made(Gpt, post_norm=True), GPT, **GPT_FIELDS)
    with pytest.raises(UnsupportedError, match=r"no ln_final\.w"):
        names = without(ENCODER, "ln_final.w")
        interp.from_pytorch(made(Encoder, final_norm=False), names, **ENCODER_FIELDS)
    with pytest.raises(InputError, match=r"layers\.0\.gate\.bias, layers\.0\.up\.bias"):
        interp.from_pytorch(made(Llama, gate_bias=True), LLAMA, **LLAMA_FIELDS)
