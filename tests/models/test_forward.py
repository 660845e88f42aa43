"""The pass on folded weights, and the kernels beside it, against slower calculations."""

import itertools

import pytest
import torch

from interp.models.extending import extender_of
from interp.models.family import family_of
from interp.models.transformer import affine
from interp.models.transformer.folding import fold
from interp.models.transformer.forward import forward
from interp.models.transformer.sites import Hook
from tests.helpers import VARIANTS, assert_close, each_variant, precision, random_model, random_toks


@each_variant
@pytest.mark.parametrize("batch", [3, 20], ids=["computed", "first layer looked up"])
def test_the_pass_gives_the_models_activations(variant, batch):
    model, toks = random_model(variant), random_toks(batch=batch)
    hooks = Hook.RESID_PRE, Hook.Q, Hook.K, Hook.V, Hook.PATTERN, Hook.Z, Hook.RESID_POST
    sites = [hook.at(layer) for layer in range(model.cfg.n_layers) for hook in hooks]
    if model.cfg.normalization_type:
        sites.append(Hook.SCALE.at(0))
    logits, activations = forward(fold(family_of(model)), toks, sites)
    own_logits, cache = model.run_with_cache(toks)
    assert_close(logits, own_logits, precision(variant))
    for site in sites:
        assert_close(activations[site], cache[str(site)], precision(variant))


@pytest.mark.parametrize("variant", sorted(VARIANTS.keys() - {"bidirectional", "masked"}))
def test_the_sibling_kernel_gives_the_passes_logits(variant):
    extender, past = extender_of(family_of(random_model(variant)), 3), None
    for length in (1, 2, 3):
        logits, past = extender.extend(past, torch.arange(7), remember=True)
        newest_first = torch.tensor([*itertools.product(range(7), repeat=length)])
        assert_close(logits, extender.logits(newest_first.flip(1))[:, -1])


LAYOUTS = {
    "plain": lambda x, W, b: (x, W, b),
    "no bias": lambda x, W, b: (x, W, None),
    "every other": lambda x, W, b: (x[..., ::2], W[::2, ::2], b[::2]),
    "transposed": lambda x, W, b: (x.transpose(0, 1), W.T.contiguous().T, b),
    "repeated": lambda x, W, b: (x[:1].expand_as(x), W[:1].expand_as(W), b[:1].expand_as(b)),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_large_product_in_any_layout(layout):
    generator = torch.Generator().manual_seed(0)
    shapes = (40, 100, 80), (80, 130), (130,)
    x, W, b = layout(*(torch.randn(shape, generator=generator) for shape in shapes))
    assert x.numel() * W.shape[1] >= affine.LEAST_PRODUCTS
    expected = x.double() @ W.double() + (0 if b is None else b)
    assert_close(affine.affine(x, W, b), expected, 1e-5)


def test_a_large_product_keeps_its_gradient():
    x, W = torch.ones(4000, 80, requires_grad=True), torch.ones(80, 130)
    affine.affine(x, W, None).sum().backward()
    assert (x.grad == 130).all()


@pytest.mark.skipif(not affine.HAS_ONEDNN, reason="this PyTorch has no oneDNN")
def test_products_and_gradients_through_onednn_on_any_processor(monkeypatch):
    monkeypatch.setattr(affine, "USES_ONEDNN", True)
    generator = torch.Generator().manual_seed(0)
    shapes = (50, 80, 48), (48, 70), (70,)
    given = x, weight, bias = [torch.randn(s, generator=generator).requires_grad_() for s in shapes]
    ours, theirs = affine.affine(x, weight, bias), x @ weight + bias
    assert "WithGradient" in ours.grad_fn.name()
    assert_close(ours, theirs, 1e-5)
    gradients = (torch.autograd.grad(y.square().sum(), given) for y in (ours, theirs))
    for our_gradient, their_gradient in zip(*gradients, strict=True):
        assert_close(our_gradient, their_gradient, 1e-4)
