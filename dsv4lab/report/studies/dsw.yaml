# The DSW study's own figures. None of them was measured by this project.
credit: lyydfys, May 2026 (github.com/lyydfys/deepseek-v4-flash-rocm-vllm-repro)
title: The DSW study
date: "2026-05-01"
hardware: one AMD GPU on ModelScope DSW
model: deepseek-ai/DeepSeek-V4-Flash
engine: vLLM 0.20.1, eager, with the study's own patches
workload: one request at a time, one try a cell

notes:
  problems:
    - With the model's own index_topk of 512, a key at the start of an 8K prompt came back wrong.
    - Attached to the running server, rocprofv3 gave no table of kernels.
  patches:
    - Its vLLM has patches that fall back on plain torch. The study does not publish them.
  correctness:
    - >-
      After a restart at index_topk 4096, it found a key in prompts of 2K, 8K and 32K tokens, with one
      try at each length.
  bottlenecks:
    - >-
      It names sparse MLA and its indexer, the FlashMLA fallbacks, unfused norm, RoPE, cache and mHC
      steps, the MXFP4 experts, eager mode and the lack of speculation. It has no kernel timings.
    - At 32K, the first token took 440.04 s for a prompt of 32,713 tokens.
  reproduce:
    - Its repository has its scripts. The workbench's profile dsw has its launch settings.

environment: {Python: 3.12.13, torch: 2.10.0+git8514f05, HIP: 7.2.53211, vLLM: 0.20.1}

flags:
  max-model-len: 32768
  max-num-seqs: 8
  max-num-batched-tokens: 16384
  gpu-memory-utilization: "0.90"
  kv-cache-dtype: fp8
  block-size: 256
  moe-backend: triton
  enforce-eager: "true"

gates:
  - {check: short question, seconds: 13.540, outcome: pass}
  - {check: needle at 2K, seconds: 53.376, outcome: pass}
  - {check: needle at 8K, seconds: 151.976, outcome: pass}
  - {check: needle at 32K, seconds: 497.470, outcome: pass}
  - {check: counting question after the 32K needle, seconds: 1.652, outcome: pass}

# The two arms used different keys and prompts, so they are never pooled.
own_topk: 512
arms:
  matrix:
    key: KITE_7913_ORBIT
    needles: # index_topk, tokens, depth, outcome, seconds, answer
      - [512, 2048, 0.0, pass, 38.60, null]
      - [512, 4096, 0.0, pass, 45.32, null]
      - [512, 8192, 0.0, wrong, 70.92, KITE-1984]
      - [512, 8192, 0.5, pass, 175.50, null]
      - [512, 8192, 1.0, pass, 175.50, null]
      - [2048, 8192, 0.0, pass, 139.51, null]
      - [2048, 16384, 0.0, pass, 176.77, null]
      - [2048, 32768, 0.0, wrong, 303.88, (the key without its last word)]
      - [3072, 32768, 0.0, wrong, 519.05, KITE_7912]
      - [3584, 32768, 0.0, wrong, 549.69, KITE_ORBIT_7913]
      - [4096, 32768, 0.0, pass, 572.91, null]
  8K sweep:
    key: cobalt-7391
    profiled: 4096
    needles: # their depth is not published
      - [1024, 8192, null, pass, 138.563, null]
      - [1536, 8192, null, pass, 154.255, null]
      - [2048, 8192, null, pass, 156.403, null]
      - [4096, 8192, null, pass, 151.976, null]
    timings: # index_topk, length, prompt tokens, TTFT in seconds; the baseline is first
      - [4096, 8192, 8185, 96.589]
      - [1024, 8192, 8185, 95.217]
      - [1536, 8192, 8185, 94.250]
      - [2048, 8192, 8185, 80.313]

negative_cases:
  - name: batched_tokens_32k
    settings: {engine.flags.max-num-batched-tokens: 32768}
    kind: kv_budget
    figures: {needed_gib: 13.17, available_gib: 1.39, estimated_max_model_len: 3448}
  - name: topk_2048_at_32k
    settings: {model.overrides.index_topk: 2048}
    kind: wrong_answer
    figures: {http_status: 200}
  - name: listed_but_silent
    kind: not_generating
