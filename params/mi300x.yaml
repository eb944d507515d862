# The pins and launch settings are those of the MI300X study (Ryan Zhou, August 2026).
about: DeepSeek-V4-Flash-0731 in production on one MI300X, with DSpark and CPU offload.
study: mi300x

model:
  source: huggingface
  id: deepseek-ai/DeepSeek-V4-Flash-0731
  revision: 7872f01b1d1fe23eabc4c98b48bffcef5a386062
  size: 167GB

engine:
  kind: vllm
  launcher: native # inside the image; `compose` starts the image from outside
  entry: serve
  port: 8000
  flags:
    trust-remote-code: true
    tokenizer-mode: deepseek_v4
    tool-call-parser: deepseek_v4
    reasoning-parser: deepseek_v4
    enable-auto-tool-choice: true
    generation-config: vllm
    enable-prompt-tokens-details: true
    kv-cache-dtype: fp8
    block-size: 256
    max-model-len: 256K
    kv-cache-memory-bytes: 20GB
    kv-offloading-size: 96
    kv-offloading-backend: native
    max-num-seqs: 64
    max-num-batched-tokens: 2048
    long-prefill-token-threshold: 1024
    moe-backend: triton # needs the pack's fused SiLU; without a pack, set triton_unfused
    linear-backend: auto
    speculative-config:
      method: dspark
      num_speculative_tokens: 7
      draft_sample_method: probabilistic
      rejection_sample_method: block
  env: # a pack adds AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE, which names its table
    VLLM_ROCM_USE_AITER: 1
    VLLM_ROCM_USE_SKINNY_GEMM: 0
    HSA_COREDUMP_PATTERN: /var/tmp/gpucore.%p
  milestones:
    - DSpark draft model loaded
    - Model loading took
    - GPU KV cache size
    - Maximum concurrency for
    - Created mmap file
    - Capturing CUDA graphs
    - FULL) # "(FULL)" with a drafter, and "(decode, FULL)" without one
    - Application startup complete
  start_timeout_s: 30min
  health_timeout_s: 5min
  stop_timeout_s: 2min

patches:
  gpu: gfx942
  pack: null # a checkout of the study's repository
  # With the compose launcher, set vllm_dir to a copy of the image's packages. See docs/patches.md.

canary:
  enabled: true

stack:
  image: vllm/vllm-openai-rocm@sha256:e68d18b2ba50298661bfc49baf01158fbf036645c2362cccf3e8a7a79fe6c69a

gates:
  questions:
    - {ask: "What is 17 x 23?", expect: 391}
  warmup_tokens: 8900

needle:
  lengths: [8K, 32K, 128K, 256K]
  depths: [0, 0.5, 1]
  compare_cached: true
  pass_mark: 100%

audit:
  enabled: true
  lengths: [4K, 32K, 256K]
  streams: 64

accuracy: # for its notebook, or --only accuracy
  lengths: [4K, 32K]
  streams: 128

tool_calls:
  suites: [two_turn, agent]
  long_prompt_tokens: 32K
  load_streams: 8
  pass_mark: 90%
  bfcl_cases: 90
  bfcl_pass_mark: 75% # the study had 74 to 76 of its own 90
  speculation_toggle: {engine.flags.speculative-config: null}
  speculation_lengths: [32K]

load:
  streams: [1, 2, 4, 8, 64]
  repeats: 3
  prompt_words: 400
  output_tokens: 512
  output_tokens_at: {64: 256}
  temperature: 1.0
  top_p: 0.95
  prefill_tokens: 8900
  evict_tokens: 2.5M
  isolation_tokens: 52K

topk_sweep:
  key: long-prefill-token-threshold
  values: [0, 1024]
  timing: isolation
  timing_lengths: [52K]

profiling: # for its notebook, or --only profiling
  streams: 8

negative_cases:
  pool_30gb:
    about: A 30 GB pool loads, and then leaves the ROCm runtime no memory in graph capture.
    provoke: launch
    set: {engine.flags.kv-cache-memory-bytes: 30GB}
    expect: hsa_out_of_resources
