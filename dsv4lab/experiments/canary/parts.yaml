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
