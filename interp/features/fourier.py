"""The discrete Fourier transform along a token axis, as it is used to read a model.

Frequency k makes k whole turns over the n tokens. On real numbers, k and n − k are one wave, so the
frequencies run from 0, the constant, to n // 2.
"""

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

SHUFFLES = 200
LEAST_KEY_SHARE = 0.01
"""Of the power that is not constant."""


def frequency_of_each(n: int) -> Int[Tensor, " n"]:
    """That of each entry of a transform of length n."""
    turns = torch.arange(n)
    return torch.minimum(turns, n - turns)


def power_by_channel(vectors: Float[Tensor, "*token channel"]) -> Float[Tensor, "... channel"]:
    """Each frequency's part of the sum of squares, along every axis but the last."""
    axes = range(vectors.ndim - 1)
    transform = torch.fft.fftn(vectors, dim=tuple(axes), norm="ortho")
    power = transform.real.square() + transform.imag.square()
    for axis in axes:
        n = power.shape[axis]
        folded = torch.zeros_like(power.narrow(axis, 0, n // 2 + 1))
        power = folded.index_add(axis, frequency_of_each(n), power)
    return power


def key_frequencies(vectors: Float[Tensor, "token channel"]) -> list[int]:
    """Those that stand out from what the same vectors give in a random order, strongest first.

    A frequency stands out if it has more power than the strongest does in each of 200 shuffles.
    Those are then taken away and the rest is tried again, so that they hide no weaker one.
    """
    n = len(vectors)
    rest = _with_few_channels(vectors.double() - vectors.double().mean(0))
    least = LEAST_KEY_SHARE * float(rest.square().sum())
    generator = torch.Generator().manual_seed(0)
    keys: list[int] = []
    while True:
        orders = (torch.randperm(n, generator=generator) for _ in range(SHUFFLES))
        by_chance = max(float(power_by_channel(rest[order]).sum(1).max()) for order in orders)
        power = power_by_channel(rest).sum(1)
        # A shuffle also spreads the power over the frequencies that have been taken away.
        crowding = (n // 2) / max(1, n // 2 - len(keys))
        threshold = max(least, crowding * by_chance * (1 + 1e-9))
        found = [k for k in power.argsort(descending=True).tolist() if power[k] > threshold]
        if not found:
            return keys
        keys += found
        is_key = torch.isin(frequency_of_each(n), torch.tensor(keys))
        rest = torch.fft.ifft(torch.fft.fft(rest, dim=0) * ~is_key[:, None], dim=0).real


def _with_few_channels(vectors: Float[Tensor, "token channel"]) -> Float[Tensor, "token _fewer"]:
    """The same vectors in a basis of their own span, which keeps every frequency's power."""
    if vectors.shape[1] <= len(vectors):
        return vectors
    return torch.linalg.qr(vectors.T, mode="r").R.T


def plane_of(vectors: Float[Tensor, "token channel"], k: int) -> Float[Tensor, "2 channel"]:
    """Two directions at right angles, which span the cosine and the sine of one frequency."""
    wave = torch.fft.fft(vectors, dim=0)[k]
    both = rearrange([wave.real, -wave.imag], "direction channel -> channel direction")
    return torch.linalg.qr(both).Q.T
