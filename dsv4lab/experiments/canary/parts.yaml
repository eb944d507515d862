# The parts of the engine that the canary can suspect: why, the patches that touch each, and the
# flags that go around it. Each suspicion has its line in zh.yaml.
prefill:
  suspicion: Even the first token is off, so suspect the prefill, or a layer that it shares.
  patches: [sparse_prefill_fallback, qnorm_rope_insert_fallback, mhc_fallback, e8m0_scales,
    fp8_einsum_fallback, mxfp4_unfused, bitmatrix_mask, gemm_tuning_tables, fast_kernels]
  flags: {moe-backend: triton_unfused, enforce-eager: true}
decode:
  suspicion: The first token is right and later ones are not, so suspect decoding.
  patches: [sparse_decode_fallback, qnorm_rope_insert_fallback, mla_cache_format, fast_kernels]
  flags: {enforce-eager: true, async-scheduling: false}
indexer:
  suspicion: It goes wrong only once entries have to be dropped, so suspect the indexer.
  patches: &indexer [indexer_fnuz_writer, indexer_cache_assert, topk_fallback, deterministic_topk,
    aiter_64bit_offsets, fast_kernels]
  flags: {}
indexer in decode:
  suspicion: >-
    It goes wrong only once entries have to be dropped, and after the first token, so suspect the
    indexer in decoding.
  patches: *indexer
  flags: {enforce-eager: true}
prefix cache:
  suspicion: The same prompts are right when cold, so suspect the prefix cache.
  patches: [kv_load_fence]
  flags: {enable-prefix-caching: false}
batching:
  suspicion: The same prompts are right alone, so suspect batching.
  patches: [topk_fallback, bitmatrix_mask, fast_kernels]
  flags: {max-num-seqs: 1, async-scheduling: false}
clamp:
  suspicion: The needles are right, so suspect a fused SiLU that omits or changes swiglu_limit.
  patches: [mxfp4_unfused, fused_silu_routing, fast_kernels]
  flags: {moe-backend: triton_unfused}
sink:
  suspicion: The needles are right, so suspect an attention kernel that omits or miscounts the sink.
  patches: [sparse_prefill_fallback, sparse_decode_fallback, fast_kernels]
  flags: {}
rope:
  suspicion: The needles are right, so suspect which layers get YaRN. Only compressed ones should.
  patches: [window_rope]
  flags: {}
causality:
  suspicion: The needles are right, so suspect which tokens a query may see.
  patches: [sparse_prefill_fallback, sparse_decode_fallback, fast_kernels]
  flags: {}
indexer keys:
  suspicion: The needles are right, so suspect the scales of the indexer's keys, or its top-k.
  patches: *indexer
  flags: {}
cache layout:
  suspicion: The same prompts are right with four layers, so suspect the layout of the KV cache.
  patches: [indexer_fnuz_writer, indexer_cache_assert, mla_cache_format, fast_kernels]
  flags: {}
far blocks:
  suspicion: The same prompts are right in nearer blocks, so suspect 32-bit offsets into the cache.
  patches: [aiter_64bit_offsets, fast_kernels]
  flags: {}
speculation:
  suspicion: The same prompts are right without speculation, so suspect how drafts are verified.
  patches: [causal_verify, fast_kernels]
  flags: {speculative-config: null, spec-method: null, spec-tokens: null}
