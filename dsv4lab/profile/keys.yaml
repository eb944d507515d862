# Settings that are treated in a special way. schema.py says what each one is.

# The environment variables that set a key, unless model.from_variables is false.
variables:
  MODEL_ID: model.id
  MODEL_DIR: model.dir
  RUN_MODEL_DIR: model.run_dir
  SERVED_MODEL_NAME: model.served_name
  MAX_MODEL_LEN: engine.flags.max-model-len
  TOPKS: topk_sweep.values

# Flags that the workbench passes itself, and the setting to use instead of each.
managed_flags:
  host: engine.host
  port: engine.port
  model: model.dir
  served-model-name: model.served_name

# vLLM's short flags. A profile stores the long name.
short_flags:
  ac: attention-config
  asc: api-server-count
  cc: compilation-config
  dc: diffusion-config
  dcp: decode-context-parallel-size
  dp: data-parallel-size
  dpa: data-parallel-address
  dpb: data-parallel-backend
  dpe: data-parallel-external-lb
  dph: data-parallel-hybrid-lb
  dpl: data-parallel-size-local
  dpm: data-parallel-multi-port-external-lb
  dpn: data-parallel-rank
  dpp: data-parallel-rpc-port
  dpr: data-parallel-start-rank
  ep: enable-expert-parallel
  n: nnodes
  o: optimization-level
  pcp: prefill-context-parallel-size
  pp: pipeline-parallel-size
  q: quantization
  r: node-rank
  sc: speculative-config
  tp: tensor-parallel-size

# Paths. A relative one starts from the profile's own folder.
paths:
  - model.dir
  - model.run_dir
  - needle.text
  - patches.pack
  - patches.vllm_dir
  - accuracy.data_dir
  - profiling.rules
  - profiling.against
path_lists: [patches.files, patches.gemm_tables, tool_calls.files, gemms.logs, gemms.traces]

# The lengths of prompts, which the preflight compares with max-model-len.
prompt_lengths:
  - needle.lengths
  - topk_sweep.lengths
  - topk_sweep.timing_lengths
  - tuning.lengths
  - gates.warmup_tokens
  - tool_calls.speculation_lengths
  - tool_calls.long_prompt_tokens
  - load.prefill_tokens
  - load.isolation_tokens
