# The lines of a log that are no cause. They are written as the patterns of failures.yaml are.

# Where in its life the server was.
marks:
  ready: |
    Application startup complete
  stopping: |
    [shutdown]
    Shutdown initiated
    Shutting down FastAPI
    Waiting for application shutdown
  # These say that it failed, and never why.
  wrapper: |
    Engine core initialization failed
    EngineCore failed to start
    EngineCore encountered a fatal error
    EngineCore hit an exception
    WorkerProc initialization failed
    WorkerProc failed to start
    WorkerProc hit an exception
    Engine process failed to start
    EngineDeadError
    died unexpectedly
    died, exit code
    Engine process (pid...) died
    is already dead
    vLLM failed to start
    Application startup failed
    Scheduler hit an exception
    Worker failed with error
    failed to be inspected
    Segmentation fault
    core dumped
    段错误
    核心已转储
    Fatal Python error
    terminate called after throwing
    aborting with error
  traceback: |
    Traceback (most recent call
    .py", line {line}, in
  # The middle of a long log is read closely only near a known line. These make an alarm known.
  alarm: |
    SIGSEGV
    Segfault
    with code 139
    exit code -11
    exit code: -11
    fatal error:
    致命错误
    failed to legalize
    LLVM ERROR
    ptxas fatal
    nvcc fatal
    ninja: build stopped
    not JSON compliant
    tensor contains either
    NaN detected
    NaNs detected
    detected NaN
    found NaN
    contains NaN
    NaN in
    NaNs in
    NaN logits
    Corrupted: {count} reqs
  # One request was refused, and the server is well.
  refusal: |
    maximum context length is
    is longer than the maximum model length
  # AITER has a module, so a wait for the lock of its build is over.
  built: |
    finish build [
    import [module_
    broke stale lock at
  # The figures of a start-up.
  milestone: |
    Model loading took {weights_gib} G
    Loading model weights took {weights_gib} G
    Available KV cache memory: {available_gib} GiB
    KV cache size: {kv_cache_tokens} tokens
    Maximum concurrency for {max_model_len} tokens per request: {max_concurrency}x
    Created mmap file...({mmap_gb} GB)
    max_num_scheduled_tokens is set to {max_num_scheduled_tokens}
    'max_num_batched_tokens': {max_num_batched_tokens}

# What was switched on. A fix in failures.yaml can depend on these.
facts:
  speculation: |
    speculative_config=SpeculativeConfig(
    'speculative_config': {
    Loading drafter model
    draft model loaded
    SpecDecoding metrics
  dspark: |
    (method='dspark'
    'method': 'dspark'
    DSpark draft model loaded
    DSpark requires
  draft_slots: |
    the additional draft token slots
    does not have enough slots to
  offloading: |
    'kv_offloading_size':
    OffloadingConnector
    /vllm_offload_
    /kv_offload/
  eager: |
    enforce_eager=True,
    'enforce_eager': True
    Enforce eager set
  decode_graphs: |
    CUDAGraphMode.FULL_DECODE_ONLY:
    cudagraph_mode=FULL_DECODE_ONLY
    'cudagraph_mode': 'FULL_DECODE_ONLY'
  aiter: |
    Using AITER
    Using 'AITER
    Using ROCM_AITER
    Selected Aiter
    [aiter] shape is
    [aiter] [fused_moe]
    /aiter/ops/
    /aiter/fused_moe.py
    /aiter/mla.py
    [AITER] /
  fp8_cache: |
    kv_cache_dtype=fp8
    'kv_cache_dtype': 'fp8
  moe_auto: |
    moe_backend='auto'
  moe_unfused: |
    moe_backend='triton_unfused'
    'moe_backend': 'triton_unfused'
  watchdog: |
    watchdog thread terminated
  debug_log: |
    Checking if ROCm platform is available
  nccl_log: |
    ] NCCL INFO
  patched: |
    overlay loaded
  broken_build: |
    .so: undefined symbol
  in_ram: |
    DefaultCPUAllocator
    Out of memory: Killed process
    OOMKilled
    node running low on memory
  # The log is from an NVIDIA GPU. ROCm says "cuda" in many places, but in none of these.
  cuda: |
    detected platform cuda
    [cuda.py:
    /platforms/cuda.py
    CUDA driver error
    CUDA_LAUNCH_BLOCKING
    /deepseek_v4/nvidia/
    /triton/backends/nvidia/
    -packages/nvidia/
    /usr/local/cuda
  # An exception was raised, whether or not the log holds it.
  cut: |
    due to an exception in a background process
    WorkerProc failed to start
    hit an exception
    failed to be inspected
    KeyboardInterrupt

# The phases of a launch. `after` holds the lines that begin one. `in` is a regular expression for
# the frames of an error, which count for more. Of several that match, the first wins.
phases:
  capturing graphs:
    in: ' in (capture_model|_?capture_cudagraphs|profile_cudagraph_memory|capture_begin)\b'
    after: |
      Capturing CUDA graph
  profiling memory:
    in: ' in (determine_available_memory|determine_num_available_blocks|profile_run)\b'
    after: |
      Model loading took
  warming up:
    in: ' in (compile_or_warm_up_model|kernel_warmup|warmup_kernels)\b'
    after: |
      Maximum concurrency for
      Graph capturing finished
      Warming up DeepSeek
  making the KV cache:
    in: ' in (get_kv_cache_configs?|initialize_kv_cache|_?check_enough_kv_cache_memory)\b'
    after: |
      Available KV cache memory:
  loading weights:
    in: ' in (load_model|load_weights)\b|/model_loader/'
    after: |
      Starting to load model
      checkpoint shards:
  starting workers:
    in: ' in (init_device|init_worker|init_distributed_environment)\b'
    after: |
      Initializing a V1 LLM engine
  reading the settings:
    in: ' in (create_engine_config|create_model_config|validate_api_server_args|parse_args)\b'
    after: |
      non-default args:
      Resolved architecture:
      usage: vllm
  serving:
    in: ' in (run_busy_loop|_process_engine_step|output_handler|sample_tokens)\b'
    after: |
      Avg prompt throughput
      Dumping input data for
      EngineCore encountered a fatal

# Regular expressions, one a line. Each begins with fixed text, which keeps the search fast.
versions:
  vllm: |
    LLM engine \(v{version}
    server version {version}
    █  version {version}
    vLLM Version {0,30}: {version}
  torch: |
    PyTorch version {0,30}: {version}
    \] torch=={version}
  rocm: |
    ROC[Mm] [Vv]ersion {0,30}: {version}
    /opt/rocm-{version}
  triton: |
    \] triton=={version}
  aiter: |
    aiter=={version}
  nccl: |
    using nccl=={version}
    CCL version {version}
  python: |
    /python(3\.\d\d?)/
