"""DeepSeek-V4's attention cache, as FlashMLA and vLLM 0.20's Triton kernels lay it out.

A page starts with 576 bytes for each entry: 448 values in OCP FP8, on every GPU, and 64 rotated
values in bfloat16. After all of those come 8 bytes for each entry: seven exponents, each of
which scales 64 of the FP8 values, and a spare.
"""

from __future__ import annotations

import torch

PLAIN, GROUP, BODY, TAIL = 448, 64, 576, 8
FP8_MAX, BIAS = 448.0, 127


def power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """Biased exponents as float32. Unlike exp2, a shift is exact on every device."""
    return (exponents.int() << 23).view(torch.float32)


def regions(cache: torch.Tensor, entries: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views, since pages are padded and flattening across them would copy the whole cache."""
    pages = cache.view(cache.shape[0], -1)
    bodies, tails = pages[:, : entries * (BODY + TAIL)].split([entries * BODY, entries * TAIL], 1)
    return bodies.unflatten(1, (entries, BODY)), tails.unflatten(1, (entries, TAIL))


def read(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """The float32 entries at slots, none of which may be negative."""
    entries = cache.shape[1]
    bodies, tails = regions(cache, entries)
    at = (slots // entries, slots % entries)
    body, scales = bodies[at], power_of_two(tails[at][..., : PLAIN // GROUP])
    plain = body[..., :PLAIN].view(torch.float8_e4m3fn).float().unflatten(-1, (-1, GROUP))
    rotated = body[..., PLAIN:].view(torch.bfloat16).float()
    return torch.cat([plain.mul_(scales[..., None]).flatten(-2), rotated], -1)


def write(cache: torch.Tensor, entries: int, slots: torch.Tensor, values: torch.Tensor) -> None:
    """Store bfloat16 values. A negative slot marks padding, which changes nothing."""
    groups = values[:, :PLAIN].float().unflatten(1, (-1, GROUP))
    needed = groups.abs().amax(-1).clamp(min=1e-4) / FP8_MAX
    exponents = needed.log2().ceil() + BIAS
    scaled = (groups / power_of_two(exponents)[..., None]).clamp(-FP8_MAX, FP8_MAX)
    parts = (scaled.flatten(1).to(torch.float8_e4m3fn), values[:, PLAIN:])
    body = torch.cat([part.view(torch.uint8) for part in parts], 1)
    tail = torch.nn.functional.pad(exponents.to(torch.uint8), (0, 1))
    # Filtering the padding out would wait for the GPU, which a graph cannot capture. It rewrites
    # what slot 0 holds instead; vLLM gives that page to no request.
    real, slots = slots[:, None] >= 0, slots.clamp(min=0)
    at = (slots // entries, slots % entries)
    for region, new in zip(regions(cache, entries), (body, tail), strict=True):
        region[at] = torch.where(real, new, region[0, 0])
