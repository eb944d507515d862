extends: cpu
about: The MI300X study's suites, scaled down to real vLLM on the CPU and a 135M stand-in model.

needle:
  lengths: [512, 1K, 2K, 4K]

audit:
  enabled: true
  lengths: [1K, 2K]
  streams: 8
  samples: 120
  output_tokens: 1K

tool_calls:
  suites: [two_turn, agent]
  long_prompt_tokens: 512
  load_streams: 2
  max_tokens: 96
  bfcl_cases: 90
  speculation_toggle:
    engine.flags.speculative-config: {method: ngram, num_speculative_tokens: 4, prompt_lookup_max: 3}
  speculation_lengths: [512]

load:
  streams: [1, 2, 4, 8]
  rounds: 2
  repeats: 2
  output_tokens: 32
  prefill_tokens: 1K
  prefill_repeats: 3
  restart_for_prefill: true
  evict_tokens: 30K # the pool holds 23,296
  isolation_tokens: 2K

topk_sweep:
  key: long-prefill-token-threshold
  values: [0, 64]
  timing: isolation
  timing_lengths: [2K]
  timing_repeats: 3
  confirm_restarts: 2
  arms: # the cap matters only when a prefill takes several steps, as 52K does in production
    budget 256: {engine.flags.max-num-batched-tokens: 256}

profiling:
  enabled: true

tuning:
  keys:
    max-num-batched-tokens: [64, 2048]
    max-num-seqs: [2, 128]
  streams: 8
  rounds: 3

negative_cases:
  max_model_len:
    about: A length over the model's own limit is refused at start-up.
    provoke: launch
    set: {engine.flags.max-model-len: 16K}
    expect: max_model_len
  unknown_flag:
    provoke: launch
    set: {engine.flags.disable-log-request: true}
    expect: bad_argument
  unknown_parser:
    provoke: launch
    set: {engine.flags.tool-call-parser: deepseek_v9}
    expect: bad_argument
  unknown_architecture:
    provoke: launch
    set: {model.overrides.architectures: [NoSuchForCausalLM]}
    expect: unsupported_model
