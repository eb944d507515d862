"""Torch stand-ins for the compiled operators that a ROCm build of vLLM has."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import functional

from emulation import DEVICE, release

LIBRARIES = {
    name: torch.library.Library(name, "FRAGMENT") for name in ("_C", "_moe_C", "_C_cache_ops")
}
# vLLM looks these up, and torch.compile traces them in its patterns. This model never runs them.
QUANT, NORM = "Tensor! result, Tensor input", "Tensor! result, Tensor input, Tensor weight"
DYNAMIC = f"{NORM}, Tensor! scale, float epsilon, Tensor? scale_ub, Tensor!? residual"
NEVER_RUN = {
    "static_scaled_fp8_quant": f"{QUANT}, Tensor scale, (int, int)? group_shape=None",
    "dynamic_scaled_fp8_quant": f"{QUANT}, Tensor! scale",
    "dynamic_per_token_scaled_fp8_quant": f"{QUANT}, Tensor! scale, Tensor? scale_ub",
    "silu_and_mul": QUANT,
    "silu_and_mul_quant": f"{QUANT}, Tensor scale",
    "silu_and_mul_per_block_quant": "Tensor! out, Tensor input, Tensor! scales, int group_size, "
    "Tensor? scale_ub=None, bool is_scale_transposed=False",
    "fused_add_rms_norm": "Tensor! input, Tensor! residual, Tensor weight, float epsilon",
    "fused_add_rms_norm_static_fp8_quant": f"{QUANT}, Tensor! residual, Tensor weight, "
    "Tensor scale, float epsilon",
    "rms_norm_static_fp8_quant": f"{NORM}, Tensor scale, float epsilon",
    "rms_norm_dynamic_per_token_quant": DYNAMIC,
    "rms_norm_per_block_quant": f"{DYNAMIC}, int group_size, bool is_scale_transposed",
    "rotary_embedding": "Tensor! query",
    "fused_qk_norm_rope": "Tensor! qkv",
}
# An entry of the window's cache: FP8 values in groups, then rotated values, and scales apart.
PLAIN, GROUP, BODY_BYTES, SCALE_BYTES, FNUZ_MAX = 448, 64, 576, 8, 224
# What the compiled operators are built for, from csrc/ in vLLM 0.28.0.
HEADS = (8, 16, 32, 64, 128)
EXPERT_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 576)
_stand_ins: list[tuple[str, str, tuple[int, int], Callable]] = []


def operator(arguments: str, library: str = "_C", since: tuple[int, int] = (0, 0)) -> Callable:
    """The function stands in for the operator of its name, in the releases that have it."""

    def register(function: Callable) -> Callable:
        _stand_ins.append((library, function.__name__ + arguments, since, function))
        return function

    return register


def install() -> None:
    for name, arguments in NEVER_RUN.items():
        LIBRARIES["_C"].define(f"{name}({arguments}) -> ()")
    for library, schema, since, function in _stand_ins:
        if release() >= since:
            name = LIBRARIES[library].define(schema)
            LIBRARIES[library].impl(name, function, "CompositeExplicitAutograd")


@operator("(Tensor! result, Tensor input, Tensor? weight, float epsilon) -> ()")
def rms_norm(out: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> None:
    wide = None if weight is None else weight.float()
    out.copy_(functional.rms_norm(x.float(), x.shape[-1:], wide, eps))


@operator("(Tensor! out, Tensor x, float limit, float alpha=1.0, float beta=0.0) -> ()")
def silu_and_mul_with_clamp(out: Tensor, x: Tensor, limit: float, *unused: float) -> None:
    gate, up = x.float().chunk(2, -1)
    out.copy_(functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))


@operator("(Tensor x, Tensor! out, Tensor? ids=None, Tensor? experts=None) -> ()", "_moe_C")
def moe_sum(x: Tensor, out: Tensor, *unused: Tensor) -> None:
    torch.sum(x, 1, out=out)


@operator("(Tensor x) -> Tensor")
def weak_ref_tensor(x: Tensor) -> Tensor:
    return x.detach()


@operator("(Tensor x) -> Tensor")
def get_cuda_view_from_cpu_tensor(x: Tensor) -> Tensor:
    if DEVICE == "cpu":
        return x.detach()
    layout = {"shape": (x.nbytes,), "typestr": "|u1", "data": (x.data_ptr(), False), "version": 2}
    pinned = SimpleNamespace(__cuda_array_interface__=layout, owner=x)
    return torch.as_tensor(pinned, device="cuda").view(x.dtype).view(x.shape)


@operator(
    "(Tensor x, Tensor! out, Tensor! scales, int size, float eps, float low, float high, "
    "bool ue8m0, bool transposed=False, bool aligned=False) -> ()",
    since=(0, 21),
)
def per_token_group_fp8_quant(
    x: Tensor, out: Tensor, scales: Tensor, size: int, *limits: float
) -> None:
    eps, low, high, powers_of_two = limits[:4]
    groups = x.float().unflatten(-1, (-1, size))
    exact = groups.abs().amax(-1).clamp(min=eps) / high
    scales.copy_(exact.log2().ceil().exp2() if powers_of_two else exact)
    out.copy_((groups / scales[..., None]).clamp(low, high).flatten(-2).to(out.dtype))


@operator(
    "(Tensor logits, Tensor starts, Tensor ends, Tensor! out, int rows, int stride0, int stride1, "
    "int k) -> ()",
    since=(0, 21),
)
def top_k_per_row_prefill(
    logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, *sizes: int
) -> None:
    columns = torch.arange(logits.shape[1], device=logits.device)
    outside = (columns < starts[:, None]) | (columns >= ends[:, None])
    best = logits.masked_fill(outside, -torch.inf).topk(min(sizes[-1], len(columns))).indices
    chosen = torch.where(outside.gather(1, best), -1, best - starts[:, None])
    out.fill_(-1)
    out[:, : best.shape[1]] = chosen.sort(descending=True).values


@operator(
    "(Tensor logits, int queries, Tensor ends, Tensor! out, int rows, int stride0, int stride1, "
    "int k) -> ()",
    since=(0, 21),
)
def top_k_per_row_decode(
    logits: Tensor, queries: int, ends: Tensor, out: Tensor, *sizes: int
) -> None:
    ends = ends.flatten()
    top_k_per_row_prefill(logits, torch.zeros_like(ends), ends, out, *sizes)


@operator(
    "(Tensor! weights, Tensor! ids, Tensor! places, Tensor logits, bool renormalise, float scale, "
    "Tensor? bias, Tensor? tokens, Tensor? table, Tensor? padding=None, Tensor? vision=None, "
    "int first=0) -> ()",
    "_moe_C",
    since=(0, 21),
)
def topk_softplus_sqrt(weights: Tensor, ids: Tensor, places: Tensor, logits: Tensor, *more) -> None:
    if logits.shape[1] not in EXPERT_COUNTS:
        raise RuntimeError(f"vLLM's router is not compiled for {logits.shape[1]} experts.")
    scale, bias, tokens, table = more[1:5]
    scores = functional.softplus(logits.float()).sqrt()
    ids.copy_((scores + bias).topk(ids.shape[1]).indices if table is None else table[tokens.long()])
    picked = scores.gather(1, ids.long())
    weights.copy_(picked / picked.sum(1, keepdim=True) * scale)


@operator(
    "(Tensor sources, Tensor targets, Tensor sizes, bool any_order=False) -> ()", "_C_cache_ops"
)
def swap_blocks_batch(sources: Tensor, targets: Tensor, sizes: Tensor, *unused: bool) -> None:
    """Copies between raw addresses, for KV offloading."""
    for source, target, size in zip(
        sources.tolist(), targets.tolist(), sizes.tolist(), strict=True
    ):
        if DEVICE == "cpu":
            ctypes.memmove(target, source, size)
            continue
        words = target, source, size, torch.cuda.current_stream().cuda_stream
        if status := _driver().cuMemcpyAsync(*map(ctypes.c_void_p, words)):
            raise RuntimeError(f"cuMemcpyAsync failed with status {status}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    turn = torch.complex(*cos_sin.float().chunk(2, -1))
    pairs = torch.view_as_complex(x[..., PLAIN:].unflatten(-1, (-1, 2)).contiguous())
    return torch.cat([x[..., :PLAIN], torch.view_as_real(pairs * turn).flatten(-2)], -1).bfloat16()


@operator(
    "(Tensor q, Tensor kv, Tensor! cache, Tensor slots, Tensor positions, Tensor cos_sin, "
    "int heads, float eps, int entries) -> Tensor",
    since=(0, 22),
)
def fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    heads: int,
    eps: float,
    entries: int,
) -> Tensor:
    """On gfx942 the compiled operator writes the window's cache as FNUZ."""
    if heads not in HEADS and DEVICE != "cpu":  # a CPU has fewer, to save time
        raise RuntimeError(f"vLLM's insert is compiled for {HEADS} heads, not {heads}.")
    keys = _rotate(kv[: len(slots)].float(), cos_sin[positions[: len(slots)]])
    groups = keys[:, :PLAIN].float().unflatten(1, (-1, GROUP))
    exponents = (groups.abs().amax(2).clamp(min=1e-4) / FNUZ_MAX).log2().ceil()
    plain = (groups / exponents.exp2()[..., None]).flatten(1).to(torch.float8_e4m3fnuz)
    slots = slots.clamp(min=0)  # padding goes to the page that no request gets
    at = slots // entries, slots % entries
    sizes = [entries * BODY_BYTES, entries * SCALE_BYTES]
    bodies, scales = (
        part.unflatten(1, (entries, -1)) for part in cache[:, : sum(sizes)].split(sizes, 1)
    )
    parts = plain, keys[:, PLAIN:].contiguous()
    bodies[at] = torch.cat([part.view(torch.uint8) for part in parts], 1)
    scales[at] = functional.pad((exponents + 127).to(torch.uint8), (0, 1))
    q = _rotate(functional.rms_norm(q.float(), q.shape[-1:], None, eps), cos_sin[positions, None])
    return functional.pad(q, (0, 0, 0, heads - q.shape[1]))
