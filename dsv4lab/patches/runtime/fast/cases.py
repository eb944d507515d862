"""For each kernel: random arguments at the real widths, and the torch code that is its reference.

The plain case is the end of one long prompt, and is timed. The rough one has ragged lengths, empty
rows, padding, NaN in unused memory, and pages beyond 2 GiB.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import grouped_projection, indexer_logits, mla_cache, qnorm_rope, row_topk, sparse_attention
from .. import mhc as torch_mhc
from . import Function, adapters

DIM, INDEX_DIM, WINDOW, RATIO, PER_PAGE, ROUTED, EPS = 512, 128, 128, 4, 64, 6, 1e-6
FAR_BYTES = 7 << 29  # that a rough cache spans, with gaps between its pages
OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@dataclass(frozen=True)
class Shape:
    """A call's size and kind. The defaults are DeepSeek-V4-Flash's widths."""

    tokens: int
    rough: bool = False
    adapted: bool = False  # with the arguments of vLLM's own function, and not the reference's
    fnuz: bool = False  # the GPU's own FP8 type
    ranks: int = 1  # of tensor parallelism, which share attention's heads and the experts' width
    padded: bool = False  # vLLM 0.20 pads a rank's heads to all of them
    context: int = 8192
    topk: int = 512
    heads: int = 64
    hidden: int = 4096
    experts: int = 256
    inner: int = 2048

    def lengths(self, decoding: bool) -> Tensor:
        """How many tokens each one can see, itself included."""
        if self.rough:
            return torch.randint(self.context, [self.tokens]) * (torch.arange(self.tokens) % 3 > 0)
        earlier = torch.arange(self.tokens).flip(0) * (not decoding)
        return (self.context - earlier).clamp(min=1)


@dataclass
class Case:
    reference: Function
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    read: Callable[[Any], Sequence[Tensor]] = tuple  # what is compared, given the call's result

    def call(self, function: Function) -> Any:
        return function(*self.args, **self.kwargs)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _fp8(shape: Shape, *sizes: int) -> tuple[Tensor, float]:
    """Random values in the GPU's own type, and the scale that makes them the same in both."""
    values = (torch.randn(sizes) * 16).to(OCP)
    if shape.fnuz:
        return _without_minus_zero(values.view(torch.uint8)).view(FNUZ), 2.0
    return values, 1.0


def _without_minus_zero(codes: Tensor) -> Tensor:
    return codes.masked_fill(codes == 0x80, 0)


def _pages(shape: Shape, entries: int, entry_bytes: int, per_page: int = PER_PAGE) -> Tensor:
    """A cache full of NaN. vLLM gives page 0 to no request."""
    count, size = 2 + entries // per_page, per_page * entry_bytes
    stride = (FAR_BYTES // (count - 1) // 576 if shape.rough else -(-size // 576)) * 576
    flat = torch.empty((count - 1) * stride + size, dtype=torch.uint8)
    return flat.as_strided((count, per_page, entry_bytes), (stride, entry_bytes, 1)).fill_(0xFF)


def _recode(cache: Tensor, exponent_step: int) -> None:
    """Turn attention's cache from OCP to FNUZ with a step of 1, and back with -1."""
    bodies, tails = mla_cache.regions(cache, PER_PAGE)
    tails += exponent_step % 256
    if exponent_step > 0:
        bodies[..., : mla_cache.PLAIN] = _without_minus_zero(bodies[..., : mla_cache.PLAIN])


def _lists(shape: Shape, decoding: bool) -> list[Tensor]:
    """Each token's compressed entries and its window, as rows that end in -1."""
    seen, entries = shape.lengths(decoding)[:, None], shape.context // RATIO
    scores = torch.rand(shape.tokens, entries)
    scores.masked_fill_(torch.arange(entries) >= seen // RATIO, -1)
    best = scores.topk(min(shape.topk, entries))
    chosen = best.indices.masked_fill(best.values < 0, -1).sort(descending=True).values
    return [chosen.int(), (seen - 1 - torch.arange(WINDOW)).clamp(min=-1).int()]


def _spoil(shape: Shape, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The lists and their lengths. A rough one has holes, and a stale entry beyond its end."""
    lengths = (rows >= 0).sum(1).int()
    if shape.rough:
        rows = torch.where(rows < 0, 0, rows.masked_fill(torch.rand(rows.shape) < 0.1, -1))
    return rows[:, None], lengths


def _queries(shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, their sinks, and the result. A padding head's sink is minus infinity."""
    heads = shape.heads if shape.padded else shape.heads // shape.ranks
    q, sink = _random(shape.tokens, heads, DIM) * 2, torch.randn(heads) + 6
    sink[-1] = -torch.inf if shape.rough else 0
    return q, sink, torch.full_like(q, torch.nan)


def sparse_prefill(shape: Shape) -> Case:
    (q, sink, out), (chosen, window) = _queries(shape), _lists(shape, decoding=False)
    entries, scale = shape.context // RATIO, DIM**-0.5
    rows = torch.cat([chosen + (chosen >= 0), window + (window >= 0) * (1 + entries)], 1)
    indices, lengths = _spoil(shape, rows.int().sort(descending=True).values)
    kv = _random(1 + entries + shape.context, 1, DIM)
    kv[0] = torch.nan
    named = {"q": q, "kv": kv, "indices": indices, "topk_length": lengths, "attn_sink": sink}
    if shape.adapted:
        named |= {"scale": scale, "head_dim": DIM, "nope_head_dim": 448, "rope_head_dim": 64}
    named |= {"output": out} if shape.adapted else {"sm_scale": scale, "out": out}
    return Case(sparse_attention.prefill, (), named, lambda _: [out])


def _cached(shape: Shape, rows: Tensor, per_page: int) -> tuple[Tensor, ...]:
    """A cache in which each token has entries of its own, and their lists: dense, then ragged."""
    cache = _pages(shape, rows.numel(), mla_cache.BODY + mla_cache.TAIL, per_page)
    slots = per_page + torch.randperm(rows.numel())
    mla_cache.write(cache, per_page, slots, _random(len(slots), DIM))
    slots, lengths = _spoil(shape, slots.int().view_as(rows).masked_fill(rows < 0, -1))
    bounds = functional.pad(lengths.cumsum(0), (1, 0)).int()
    return cache, slots, lengths, slots[:, 0][rows >= 0], bounds


def sparse_decode(shape: Shape) -> Case:
    """A top-k of 0 is a layer with a window alone. The rough pages are those of ratio 128."""
    (q, sink, out), (chosen, window) = _queries(shape), _lists(shape, decoding=True)
    near = _cached(shape, window, PER_PAGE)
    far = _cached(shape, chosen, 2 if shape.rough else PER_PAGE) if shape.topk else (None,) * 5
    if shape.adapted:
        if adapters.window_is_fnuz():
            _recode(near[0], 1)
        lists = far[0], near[0], not shape.topk, *far[1:3], *near[1:], *far[3:]
        args = q, *lists, sink, DIM**-0.5, DIM, 448, 64, out
        return Case(sparse_attention.decode, args, read=lambda _: [out])
    named = {"q": q[:, None], "out": out[:, None], "softmax_scale": DIM**-0.5, "attn_sink": sink}
    named |= {"k_cache": near[0], "indices": near[1], "topk_length": near[2]}
    named |= {"extra_k_cache": far[0], "extra_indices_in_kvcache": far[1]}
    named |= {"extra_topk_length": far[2]}
    return Case(sparse_attention.decode, (), named, lambda _: [out])


def _streams(shape: Shape, outputs: int, scales: int) -> tuple[Tensor, ...]:
    streams, width = _random(shape.tokens, 4, shape.hidden), 4 * shape.hidden
    streams[0] *= not shape.rough
    weight = torch.randn(outputs, width) / width**0.5
    return streams, weight, torch.rand(scales) + 0.5, torch.randn(outputs)


def _owner(shape: Shape, name: str) -> list[Any]:
    """The `self` of one of vLLM's mHC methods."""
    if not shape.adapted:
        return []
    from vllm.model_executor.layers import mhc

    return [getattr(mhc, name)()]


def mhc_pre(shape: Shape) -> Case:
    args = *_streams(shape, 24, 3), EPS, EPS, EPS, 2.0, 20
    return Case(torch_mhc.pre, (*_owner(shape, "MHCPreOp"), *args))


def mhc_post(shape: Shape) -> Case:
    args = _random(shape.tokens, shape.hidden), _random(shape.tokens, 4, shape.hidden)
    mixes = torch.rand(shape.tokens, 4, 1), torch.rand(shape.tokens, 4, 4)
    return Case(torch_mhc.post, (*_owner(shape, "MHCPostOp"), *args, *mixes), read=lambda x: [x])


def mhc_head(shape: Shape) -> Case:
    out = _random(shape.tokens, shape.hidden)
    return Case(torch_mhc.head, (*_streams(shape, 4, 1), out, EPS, EPS), read=lambda _: [out])


def norms(shape: Shape) -> Case:
    both = _random(shape.tokens, 1024 + DIM) * 3
    both[0] *= not shape.rough
    return Case(qnorm_rope.norms, (*both.split([1024, DIM], 1), _random(1024), _random(DIM), EPS))


def insert(shape: Shape) -> Case:
    """The whole cache is compared, so a write to another entry shows."""
    heads = shape.heads // shape.ranks
    q, kv = _random(shape.tokens, heads, DIM) * 3, _random(shape.tokens, DIM)
    cache = _pages(shape, shape.tokens + 4 * PER_PAGE, mla_cache.BODY + mla_cache.TAIL)
    every = torch.arange(PER_PAGE, len(cache) * PER_PAGE)
    mla_cache.write(cache, PER_PAGE, every, _random(len(every), DIM))
    slots, fnuz = every.flip(0)[: shape.tokens], shape.adapted and adapters.window_is_fnuz()
    if shape.rough:
        kv *= 4.0 ** torch.randint(-12, 6, (shape.tokens, 1))
        slots = slots[:-1].masked_fill(torch.arange(shape.tokens - 1) % 4 == 1, -1)
    if fnuz:
        _recode(cache, 1)
    angles = torch.rand(shape.context + 1, 32) * 7
    args = q, kv, cache.view(len(cache), -1), slots, shape.lengths(decoding=False)
    settings = torch.cat([angles.cos(), angles.sin()], 1), *[heads] * shape.adapted, EPS

    def read(result: Tensor) -> list[Tensor]:
        if fnuz:
            _recode(cache, -1)
        return [result if shape.adapted else q, mla_cache.read(cache, every)]

    return Case(qnorm_rope.insert, (*args, *settings, PER_PAGE), read=read)


def _index(shape: Shape, requests: int, queries: int) -> tuple[Tensor, ...]:
    """The queries, their weights, the cache and its tables, and each request's keys and scales."""
    entries, own = -(-shape.context // RATIO // PER_PAGE) * PER_PAGE, shape.adapted and shape.fnuz
    kind = Shape(0, fnuz=own)
    q, q_scale = _fp8(kind, queries, shape.heads, INDEX_DIM)
    keys, key_scale = _fp8(kind, requests, entries, INDEX_DIM)
    weights = (torch.rand(queries, shape.heads) - 0.2) * q_scale
    scales = (torch.rand(requests, entries) + 0.5) * key_scale
    cache, stored = _pages(shape, requests * entries, INDEX_DIM + 4), keys.view(torch.uint8)
    tables = (len(cache) - 1 - torch.randperm(requests * entries // PER_PAGE)).view(requests, -1)
    if shape.adapted:  # in tiles of 16 keys by 16 channels
        stored = stored.view(-1, 16, INDEX_DIM // 16, 16).transpose(1, 2)
    parts = [part.reshape(*tables.shape, -1) for part in (stored, scales.view(torch.uint8))]
    cache.view(len(cache), -1)[tables] = torch.cat(parts, 2)
    return q, weights, cache, tables.int(), keys, scales


def _within(starts: Tensor, ends: Tensor) -> Callable[[Tensor], list[Tensor]]:
    def read(logits: Tensor) -> list[Tensor]:
        columns = torch.arange(logits.shape[1])
        return [logits.masked_fill((columns < starts[:, None]) | (columns >= ends[:, None]), 0)]

    return read


def _ranges(shape: Shape, requests: int, entries: int) -> tuple[Tensor, Tensor]:
    """Each token's first and last key, where the requests' keys lie end to end."""
    starts = torch.arange(shape.tokens) * requests // shape.tokens * entries
    lengths = (shape.lengths(decoding=False) // RATIO).clamp(max=entries)
    return starts.int(), (starts + lengths).int()


def indexer_prefill(shape: Shape) -> Case:
    """The rough chunk has three requests that end within a page, and is not the batch's first."""
    requests, spare = (3, 5) if shape.rough else (1, 0)
    entries = shape.context // RATIO - spare
    q, weights, cache, tables, keys, scales = _index(shape, requests, spare + shape.tokens)
    starts, ends = _ranges(shape, requests, entries)
    chunk = SimpleNamespace(token_start=spare, token_end=len(q), total_seq_lens=requests * entries)
    chunk.cu_seq_lens, chunk.block_table = torch.arange(requests + 1).int() * entries, tables
    chunk.cu_seqlen_ks, chunk.cu_seqlen_ke = starts, ends
    gathered = keys[:, :entries].flatten(0, 1), scales[:, :entries].reshape(-1, 1)
    theirs = q[spare:], gathered, weights[spare:], starts, ends
    args = theirs if shape.adapted else (q, cache, weights, chunk)
    return Case(indexer_logits.prefill, args, read=_within(starts, ends))


def indexer_decode(shape: Shape) -> Case:
    """A rough request has three queries, as with speculation."""
    queries = 3 if shape.rough else 1
    q, weights, cache, tables, keys, _ = _index(shape, shape.tokens, shape.tokens * queries)
    seen = shape.lengths(decoding=True)[:, None] - torch.arange(queries).flip(0)
    ends, width = (seen.clamp(min=0) // RATIO).int(), keys.shape[1]
    rest = (ends, tables, None, width) if shape.adapted else (tables, width, ends)
    args = q.unflatten(0, ends.shape), cache[:, :, None], weights, *rest
    return Case(indexer_logits.decode, args, read=_within(0 * ends.flatten(), ends.flatten()))


def topk(shape: Shape) -> Case:
    """Either of two equal scores may be taken, so the scores are compared, and the order."""
    (requests, spare), entries = (3, 5) if shape.rough else (1, 0), shape.context // RATIO
    logits = torch.randn(shape.tokens, spare + requests * entries)
    logits = (logits.round() if shape.rough else logits)[:, spare:]
    out = torch.zeros(shape.tokens, spare + shape.topk, dtype=torch.int32)[:, spare:]
    starts, ends = _ranges(shape, requests, entries)

    def read(_: None) -> list[Tensor]:
        taken = logits.gather(1, (starts[:, None] + out.clamp(min=0)).long()) + 0.0  # no minus zero
        scores = taken.masked_fill(out < 0, -torch.inf).sort().values
        return [scores.view(torch.int32), out < 0, out[:, 1:] > out[:, :-1]]

    return Case(row_topk.select, (logits, starts, ends, out, shape.topk), read=read)


def output_projection(shape: Shape) -> Case:
    """The activations are OCP on every GPU, and lie by group, as vLLM's kernel leaves them."""
    groups, rank = shape.heads // shape.ranks // 8, shape.hidden // 4
    x, _ = _fp8(Shape(0), groups, shape.tokens, 8 * DIM)
    activations = (
        x.transpose(0, 1),
        torch.rand(groups, 8 * DIM // 128, shape.tokens).permute(2, 0, 1),
    )
    weight, scale = _fp8(shape, groups * rank, 8 * DIM)
    scales = 2.0 ** torch.randint(-9, -6, (groups * rank // 128, 8 * DIM // 128)) * scale
    scales = (scales.view(torch.int32) >> 23).to(torch.uint8) if shape.rough else scales
    out = _random(shape.tokens, groups, rank)
    args = "bhr,hdr->bhd", activations, (weight, scales), out, (1, 128, 128)
    return Case(grouped_projection.einsum, args, read=lambda _: [out])


def compressor_gemm(shape: Shape) -> Case:
    args = _random(shape.tokens, shape.hidden), _random(shape.hidden // 2, shape.hidden)
    return Case(lambda x, weight: x.float() @ weight.float().T, args, read=lambda x: [x])


def router(shape: Shape) -> Case:
    """Coarse scores give many ties, and no near ones. The rough case routes by word."""
    logits = (torch.randn(shape.tokens, shape.experts) * 8).round() / 2
    bias, words = torch.randint(3, [shape.experts]) * 0.137, torch.randint(50, [shape.tokens])
    table = torch.rand(50, shape.experts).topk(ROUTED).indices.int() if shape.rough else None

    def reference(*_: object) -> tuple[Tensor, Tensor]:
        scores = functional.softplus(logits).sqrt()
        ids = (scores + bias).topk(ROUTED).indices if table is None else table[words].long()
        return 1.5 * functional.normalize(scores.gather(1, ids), p=1), ids

    def read(result: tuple[Tensor, Tensor]) -> list[Tensor]:
        ranked = (logits * 1024 + bias * 8).gather(1, result[1].long()).int().sort()
        distinct = result[1].sort().values.diff() > 0
        return [result[0].gather(1, ranked.indices), ranked.values, distinct]

    args = logits, logits, "sqrtsoftplus", bias, ROUTED, True, None, words.int(), table, 1.5
    return Case(reference, args, read=read)


def _experts_in_torch(
    x: Tensor, up: Any, down: Any, routing: Any, limit: float, _: Any, out: Tensor
) -> None:
    sizes = x.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    values = torch.cat([sizes, -sizes])

    def product(rows: Tensor, codes: Tensor, exponents: Tensor) -> Tensor:
        matrix = values[torch.stack([codes & 15, codes >> 4], -1).int()].view(*exponents.shape, -1)
        return rows @ (matrix * mla_cache.power_of_two(exponents)[..., None]).flatten(1).T

    (weights, ids), total = routing, values.new_zeros(out.shape)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, places = torch.where(ids == expert)
        gate, value = product(x[tokens].float(), up[0][expert], up[1][expert]).chunk(2, 1)
        inner = functional.silu(gate.clamp(max=limit)) * value.clamp(-limit, limit)
        total[tokens] += (
            product(inner, down[0][expert], down[1][expert]) * weights[tokens, places, None]
        )
    out.copy_(total)


def _precision_config(scales: Any, flex: Any) -> Any:
    """A weight's scales as `triton_kernels` takes them. vLLM must have imported that package."""
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils

    if hasattr(mxfp4_utils, "mx_scale_kwargs"):  # this vLLM also supports triton_kernels 3.8
        from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import FlexCtx, PrecisionConfig

        fields = mxfp4_utils.mx_scale_kwargs(scales)
    else:
        from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig

        fields = {"weight_scale": scales}
    return PrecisionConfig(**fields, flex_ctx=FlexCtx(rhs_data=flex))


def _vllms_experts(up: Any, down: Any, limit: float) -> tuple[Any, ...]:
    """vLLM's experts, both weights as it lays them out on this GPU, and its name for SiLU."""
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as moe
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    owner, matrices = object.__new__(moe.UnfusedOAITritonExperts), []
    config = SimpleNamespace(w1_bias=None, w2_bias=None, gemm1_clamp_limit=limit)
    for name, weights in ("w1_precision", up), ("w2_precision", down):
        matrix, flex, scales = _swizzle_mxfp4(*weights)
        setattr(config, name, _precision_config(scales, flex))
        matrices.append(matrix)
    vars(owner).update(quant_config=config, _lora_context=None)
    return owner, *matrices, moe.MoEActivation.SILU


def experts(shape: Shape) -> Case:
    """The tokens are spread evenly. In the rough case they crowd one expert, and some have none."""

    def weights(rows: int, depth: int) -> tuple[Tensor, Tensor]:
        codes = torch.randint(256, (shape.experts, rows, depth // 2), dtype=torch.uint8)
        return codes, torch.randint(120, 124, (shape.experts, rows, depth // 32), dtype=torch.uint8)

    inner = shape.inner // shape.ranks
    up, down = weights(2 * inner, shape.hidden), weights(shape.hidden, inner)
    x, liking = _random(shape.tokens, shape.hidden), torch.rand(shape.tokens, shape.experts)
    liking[:, -1] += shape.rough
    routing = torch.rand(shape.tokens, ROUTED), liking.topk(ROUTED).indices.int()
    if shape.rough:
        routing[1][1::4] = -1
    pairs, out, limit = shape.tokens * ROUTED, torch.full_like(x, torch.nan), 10.0
    scratch = _random(pairs, inner), _random(pairs, max(2 * inner, shape.hidden))
    args: Sequence[Any] = x, up, down, routing, limit, scratch, out
    if shape.adapted:
        owner, w1, w2, silu = _vllms_experts(up, down, limit)
        args = owner, out, x, w1, w2, *routing, silu, -1, None, None, None, *scratch, None, False
    return Case(_experts_in_torch, args, read=lambda _: [out])
