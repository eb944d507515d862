# The launch settings are those of the DSW study (lyydfys, May 2026), except that it binds loopback.
about: DeepSeek-V4-Flash from ModelScope, on the vLLM of a ROCm image in ModelScope DSW.
study: dsw

model:
  source: modelscope
  id: deepseek-ai/DeepSeek-V4-Flash
  size: 160GB
  served_name: deepseek-v4-flash-amd-32k
  overrides:
    index_topk: 4096

engine:
  kind: vllm # no `install`: the image's own interpreter is found and used
  port: 8000
  flags:
    dtype: auto
    trust-remote-code: true
    kv-cache-dtype: fp8
    block-size: 256
    tokenizer-mode: deepseek_v4
    tool-call-parser: deepseek_v4
    reasoning-parser: deepseek_v4
    enable-auto-tool-choice: true
    max-model-len: 32K
    max-num-seqs: 8
    max-num-batched-tokens: 16K
    gpu-memory-utilization: 0.90
    enforce-eager: true
    async-scheduling: true
    no-disable-hybrid-kv-cache-manager: true
    moe-backend: triton
    disable-uvicorn-access-log: true
  env:
    VLLM_ROCM_USE_AITER: 1
    VLLM_ENGINE_READY_TIMEOUT_S: 3600
    VLLM_RPC_TIMEOUT: 600000
  start_timeout_s: 1h
  health_timeout_s: 10min # the first request compiles kernels
  stop_timeout_s: 2min

releases:
  - since: 0.21 # plain triton rejects this model's SiLU
    flags: {moe-backend: triton_unfused}
  - since: 0.26 # two batches are in flight, so half the budget needs the study's KV cache
    flags: {max-num-batched-tokens: 8K}
  - since: 0.33 # AITER's faster experts can now route this model, and auto does not take them
    flags: {moe-backend: aiter_triton_mxfp4_bf16}

canary:
  enabled: true

needle:
  lengths: [2K, 8K, 32K]
  depths: [0]
  pass_mark: 100%

audit:
  enabled: true
  lengths: [2K, 32K]
  streams: 8

accuracy: # for its notebook, or --only accuracy
  lengths: [24K] # with this index_topk the indexer drops entries only beyond 16K
  source: modelscope
  streams: 8

topk_sweep:
  values: [1024, 1536, 2048, 4096]
  lengths: [8K, 32K]
  depths: [0]
  timing_lengths: [8K]
  timing_repeats: 3

negative_cases:
  topk_2048_at_32k:
    about: The value that looked best at 8K gave the study a wrong key at 32K, with HTTP 200.
    provoke: needle
    set: {model.overrides.index_topk: 2048}
    tokens: 32K
    depth: 0
    expect: wrong_answer
  listed_but_silent:
    about: After a long decode, the study's server listed its model while every request timed out.
    provoke: long_decode
    tokens: 4K
    expect: not_generating
  batched_tokens_32k:
    about: Doubling the token budget doubles the KV need, and vLLM's error does not name the flag.
    provoke: launch
    set: {engine.flags.max-num-batched-tokens: 32K}
    expect: kv_budget
