"""The discrete Fourier transform along a token axis, as it is used to read a model.

Frequency k makes k whole turns over the n tokens. On real numbers, k and n − k are one wave, so the
frequencies run from 0, the constant, to n // 2.
"""

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

TRIALS = 200
LEAST_KEY_SHARE = 0.01
"""Of all the variation."""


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


def key_frequencies(
    vectors: Float[Tensor, "token channel"], variation: float | None = None
) -> list[int]:
    """Those that stand out from noise, strongest first.

    Those found are taken away and the rest is tried again, so that they hide no weaker one.

    Args:
        vectors: One for each token, in order.
        variation: If the vectors are means, the sum of squares that they had before averaging.
    """
    transform = torch.fft.fft(_with_few_channels(vectors.double()), dim=0, norm="ortho")[1:]
    frequencies = frequency_of_each(len(vectors))[1:]
    power = frequencies.bincount(transform.abs().square().sum(1))
    least = LEAST_KEY_SHARE * (variation or float(power.sum()))
    keys: list[int] = []
    while True:
        is_left = ~torch.isin(frequencies, torch.tensor(keys, dtype=torch.long))
        if not is_left.any():
            return keys
        strengths = torch.linalg.svdvals(transform[is_left]).square()
        by_chance = _largest_share_in_noise(frequencies[is_left], strengths) * float(
            strengths.sum()
        )
        threshold = max(least, by_chance * (1 + 1e-9))
        ranked = power.argsort(descending=True).tolist()
        found = [k for k in ranked if k not in keys and power[k] > threshold]
        if not found:
            return keys
        keys += found


def _with_few_channels(vectors: Float[Tensor, "token channel"]) -> Float[Tensor, "token _fewer"]:
    """Vectors with the same dot products, and so the same power, in at most as many channels."""
    if vectors.shape[1] <= len(vectors):
        return vectors
    squares, directions = torch.linalg.eigh(vectors @ vectors.T)
    return directions * squares.clamp(min=0).sqrt()


def _largest_share_in_noise(
    frequencies: Int[Tensor, " entry"], strengths: Float[Tensor, " direction"]
) -> float:
    """The most that any frequency gets, in many draws of noise as strong in each direction.

    The transform of normal noise is normal noise, so it is drawn directly.
    """
    generator = torch.Generator().manual_seed(0)
    largest = 0.0
    for _ in range(TRIALS):
        noise = torch.randn(len(frequencies), len(strengths), generator=generator)
        power = frequencies.bincount(noise.square().double() @ strengths)
        largest = max(largest, float(power.max() / power.sum()))
    return largest


def plane_of(vectors: Float[Tensor, "token channel"], k: int) -> Float[Tensor, "2 channel"]:
    """Two directions at right angles, which span the cosine and the sine of one frequency."""
    wave = torch.fft.fft(vectors, dim=0)[k]
    both = rearrange([wave.real, -wave.imag], "direction channel -> channel direction")
    return torch.linalg.qr(both).Q.T
