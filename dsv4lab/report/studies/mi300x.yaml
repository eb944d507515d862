# The MI300X study's own figures. None of them was measured by this project.
credit: Ryan Zhou, August 2026 (github.com/ryanzhou/deepseek-v4-flash-mi300x)
title: The MI300X study
date: "2026-08-01"
hardware: one MI300X (gfx942, 304 compute units, 192 GiB)
model: deepseek-ai/DeepSeek-V4-Flash-0731
engine: vLLM 0.26.1rc1.dev229, with DSpark, CPU offload and the study's overlays
workload: prompts of about 400 words, 512 tokens out (256 at 64 streams), temperature 1.0, top_p 0.95

startup:
  - {weights_gib: 156.67, kv_cache_tokens: 1927444, max_model_len: 262144, max_concurrency: 7.35, mmap_gb: 103.08}

load: # streams, total tok/s, median decode tok/s a stream, median TTFT in ms
  - [1, 126.2, 168.6, 1026]
  - [2, 145.4, 152.7, 939]
  - [4, 316.8, 108.6, 369]
  - [8, 542.3, 90.3, 1027]
  - [64, 830.2, 16.4, 2190]

other_results:
  prefill of 8.9K tokens, first after a start / later: 5.3 s / 1.7 s
  cold prefill, this profile / a larger token budget: 6,988-7,019 / 7,900-8,500 tok/s
  cold prefill of 8.9K tokens under the 1,024 cap: 5,200-5,290 tok/s
  TTFT of a short request behind a 52K prefill, without / with the 1,024 cap: 8.2 s / 0.5 s
  recall at 380K with a higher max-model-len, cold / cached: 120-125 s / 0.64-2.65 s
  peak GPU memory: 204.5 of 205.8 GB
  decode with tuned GEMM tables, at 1-2 / 8-64 streams: +42-62% / +10-35%
  one stream without speculation, before / after fused SiLU and routing: 34.5 / 56.6 tok/s
  routing a layer, before / after: 42.6 / 11.9 µs
  sparse attention a request, before / after head tile 64: 317 / 142 ms
  one stream with 7 draft tokens and causal verification: 119.5 tok/s

bfcl: {low: 74, high: 76, total: 90}

negative_cases:
  - name: pool_30gb
    settings: {engine.flags.kv-cache-memory-bytes: 30000000000}
    kind: hsa_out_of_resources
