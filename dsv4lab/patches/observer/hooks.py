"""Where each operator is seen in vLLM's DeepSeek-V4 for ROCm.

The hooks wrap methods of the model's own objects, so the engine's code runs as it is. They copy
what they get, since fused kernels write in place, and wait for the GPU after each operator.
A fault of the observer ends the observation and is logged. It never fails a request.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import distributed
from vllm.forward_context import get_forward_context

from .attention import Attention, AttentionPass
from .checkpoint import Checkpoint
from .compressor import Compressor
from .experts import ExpertsPass
from .step import Step, log
from .streams import Streams

Hook = Callable[..., object] | None
# The functions that give the indexer's scores, in prefill and in decoding.
SCORES = {
    "vllm.v1.attention.ops.rocm_aiter_mla_sparse": (
        "rocm_fp8_mqa_logits",
        "rocm_fp8_paged_mqa_logits",
    ),
    "vllm._dsv4lab.indexer_logits": ("prefill", "decode"),
}
OF_EVERY_LAYER = ("mhc_pre", "experts")


class Observer:
    """Watches one worker's model. `round` names the requests that it is working on."""

    step: Step
    streams: Streams
    attending: AttentionPass
    experts: ExpertsPass

    def __init__(self, worker: Any) -> None:
        self.worker = worker
        self.round: str | None = None
        self.problem: str | None = None  # why nothing more is observed
        self.layer = 0
        self.indexer_cache: str | None = None  # set while an indexer of the model scores
        self.ranks = distributed.get_tensor_model_parallel_world_size()
        self.rank = distributed.get_tensor_model_parallel_rank()
        self._guarded(self._attach)

    def expect(self, round: str | None) -> None:
        self.round = round
        if round and self.problem:
            log(round, problem=self.problem)

    def _guarded(self, hook: Hook, *values: Any) -> None:
        if not hook or self.problem:
            return
        try:
            hook(*values)
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            self.problem = f"layer {self.layer}: {cause}"
            self.expect(self.round)

    def _wait(self) -> None:
        if self.worker.device.type != "cpu":
            torch.cuda.synchronize()

    def _watch(self, owner: Any, method: str, before: Hook = None, after: Hook = None) -> None:
        """`before` gets the call's arguments in their order, and `after` its result and those."""
        original = getattr(owner, method)

        def watched(*arguments: Any, **options: Any) -> Any:
            if not self.round:
                return original(*arguments, **options)
            values = (*arguments, *options.values())
            self._wait()
            self._guarded(before, *values)
            try:
                result = original(*arguments, **options)
                self._wait()
            except Exception:
                self._crashed(f"{getattr(owner, '__name__', type(owner).__name__)}.{method}")
                raise
            self._guarded(after, result, *values)
            return result

        setattr(owner, method, watched)

    def _crashed(self, place: str) -> None:
        if self.round:
            self._guarded(lambda: self.step.flush())
            log(self.round, crash=[place, self.layer])
            self.round = None

    # The model

    def _attach(self) -> None:
        model = self.worker.get_model()
        self.weights = Checkpoint(self.worker.vllm_config.model_config, self.worker.device)
        self.attentions: list[Attention] = []
        for number, layer in enumerate(model.model.layers):
            self._attach_layer(number, layer)
        self._watch(model.model, "forward", after=self._finish)
        self._watch(model, "compute_logits", after=self._logits)
        for name, (prefill, decode) in SCORES.items():
            if importlib.util.find_spec(name):
                module = importlib.import_module(name)
                self._watch(module, prefill, after=self._scored_prefill)
                self._watch(module, decode, after=self._scored_decode)

    def _begin(self, positions: Tensor, token_ids: Tensor) -> None:
        assert self.round
        metadata = get_forward_context().attn_metadata
        self.step = Step(
            self.round, positions, metadata, metadata[self.attentions[0].window.table_of]
        )
        self.streams = Streams(self.step, self.weights, token_ids)

    def _finish(self, result: Any, *_: Any) -> None:
        step = self.step
        self.streams.finish(result[0] if isinstance(result, tuple) else result)
        step.flush()
        for layer, attention in enumerate(self.attentions):
            for operator in (*OF_EVERY_LAYER, *attention.operators()):
                if (operator, layer) not in step.seen:
                    log(step.round, gap=[operator, layer])
        counts = {"tokens": step.count, "requests": len(step.requests), "drafts": step.drafts}
        log(step.round, rank=self.rank, **counts)
        del self.attending, self.experts

    def _logits(self, logits: Tensor | None, hidden: Tensor, *_: Any) -> None:
        if logits is not None:  # one rank has them
            self.streams.logits(hidden, logits)
            self.step.flush()

    # A layer

    def _attach_layer(self, number: int, layer: Any) -> None:
        def enter(_streams: Tensor, positions: Tensor, token_ids: Tensor, *_: Any) -> None:
            self.layer = number
            if number == 0:
                self._begin(positions, token_ids)

        def mixed(result: Any, streams: Tensor, *_: Any) -> None:
            self.streams.mixed(streams, *result[1:3])

        self._watch(layer, "forward", enter, lambda *_: self.step.flush())
        self._watch(layer, "hc_pre", after=mixed)
        if hasattr(layer, "mhc_fused_post_pre"):
            fused = layer.mhc_fused_post_pre
            self._watch(fused, "forward", after=lambda out, *_: self.streams.mixed(*out[:3]))
        for norm in (layer.attn_norm, layer.ffn_norm):
            self._watch(norm, "forward", lambda x, *_: self.streams.collapsed(x))
        self._attach_attention(number, layer.attn)
        self._attach_experts(number, layer.ffn)

    def _attach_attention(self, number: int, outer: Any) -> None:
        # Early releases have a wrapper inside the layer, and the attention itself inside that.
        module = outer if hasattr(outer, "swa_cache_layer") else outer.mla_attn
        count = self.weights.config["num_attention_heads"] // self.ranks
        heads = slice(self.rank * count, (self.rank + 1) * count)
        attention = Attention(module, self.weights, number, heads)
        self.attentions.append(attention)

        def enter(_positions: Tensor, x: Tensor, *_: Any) -> None:
            self.streams.enter(number, "attn", x[: self.step.count])
            self.attending = AttentionPass(attention, self.step, x[: self.step.count])

        def leave(output: Tensor, *_: Any) -> None:
            self.attending.finish(output[: self.step.count])
            self.streams.leave(number, output)

        def inserted(result: Tensor | None, q: Tensor, *_: Any) -> None:
            self.attending.inserted(q if result is None else result)

        def attending(*_: Any) -> None:
            self.attending.attending(module.topk_indices_buffer)

        def attended(_result: None, _q: Tensor, _kv: Tensor, _at: Tensor, output: Tensor) -> None:
            ours = output[: self.step.count, :count]
            every = ours.clone() if self.ranks == 1 else self._of_every_rank
            self.attending.result = every[: self.step.count]
            self.attending.attended(ours)

        self._watch(outer, "forward", enter, leave)
        self._watch(
            module,
            "_fused_qnorm_rope_kv_insert",
            lambda q, kv, *_: self.attending.projected(q, kv),
            inserted,
        )
        place = (
            (module, "forward_mqa")
            if hasattr(module, "forward_mqa")
            else (module.mla_attn, "forward")
        )
        if self.ranks > 1:
            self._gather_after(*place, count)
        self._watch(*place, attending, attended)
        if attention.compressor:
            self._attach_compressor(module.compressor, attention.compressor)
        if attention.key_compressor:
            self._attach_compressor(module.indexer.compressor, attention.key_compressor)
            self._attach_indexer(module.indexer)

    def _gather_after(self, owner: Any, method: str, heads: int) -> None:
        """Collect all heads' attention. A rank that has stopped observing must still take part."""
        attend = getattr(owner, method)

        def gathering(*arguments: Any, **options: Any) -> None:
            attend(*arguments, **options)
            if self.round:
                ours = (*arguments, *options.values())[-1][:, :heads].contiguous()
                self._of_every_rank = distributed.tensor_model_parallel_all_gather(ours, 1)

        setattr(owner, method, gathering)

    def _attach_compressor(self, module: Any, compressor: Compressor) -> None:
        def compressed(_result: None, projected: Tensor, *_: Any) -> None:
            compressor.check(self.step, self.attending.x, projected[: self.step.count])

        self._watch(module, "forward", after=compressed)

    def _attach_indexer(self, module: Any) -> None:
        def begin(_x: Tensor, queries: Tensor, _keys: None, head_weights: Tensor) -> None:
            layer = self.attending
            assert layer.indexer
            layer.indexer.begin(layer.x, layer.low_rank, queries, head_weights)
            self.indexer_cache = module.k_cache.prefix

        def end(*_: Any) -> None:
            self.indexer_cache = None

        self._watch(module.indexer_op, "forward", begin, end)

    def _scored_prefill(self, logits: Tensor, *values: Any) -> None:
        if self.indexer_cache and self.attending.indexer:
            for chunk in self.step.metadata[self.indexer_cache].prefill.chunks:
                if any(value is chunk or value is chunk.cu_seqlen_ks for value in values):
                    self.attending.indexer.scored_prefill(logits, chunk)

    def _scored_decode(self, logits: Tensor, *_: Any) -> None:
        if self.indexer_cache and self.attending.indexer:
            is_padded = self.step.metadata[self.indexer_cache].decode.requires_padding
            if not is_padded:
                self.attending.indexer.scored_decode(logits)

    def _attach_experts(self, number: int, module: Any) -> None:
        def enter(x: Tensor, *_: Any) -> None:
            x = x[: self.step.count]
            self.streams.enter(number, "ffn", x)
            self.experts = ExpertsPass(self.step, self.weights, number, x, self.streams.token_ids)

        def leave(output: Tensor, *_: Any) -> None:
            self.experts.finish(output[: self.step.count])
            self.streams.leave(number, output)

        def routed(result: tuple[Tensor, Tensor], *_: Any) -> None:
            self.experts.routed = result[0].clone(), result[1].clone()

        def shared(output: Tensor, *_: Any) -> None:
            self.experts.shared = output.clone()

        self._watch(module, "forward", enter, leave)
        if hasattr(module.experts, "router"):
            self._watch(module.experts.router, "select_experts", after=routed)
        if module.shared_experts is not None and self.ranks == 1:  # a rank has only a part of it
            self._watch(module.shared_experts, "forward", after=shared)
