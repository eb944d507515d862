"""Lines that are no cause, and say where in its life the server was."""

READY = "Application startup complete"

STOPPING = """[shutdown]
    Shutdown initiated
    Shutting down FastAPI
    Waiting for application shutdown"""

# These say that it failed, and never why.
WRAPPERS = """Engine core initialization failed
    EngineCore failed to start
    EngineCore encountered a fatal error
    EngineCore hit an exception
    WorkerProc initialization failed
    WorkerProc failed to start
    WorkerProc hit an exception
    Engine process failed to start
    EngineDeadError
    died unexpectedly
    Worker failed with error
    failed to be inspected
    Segmentation fault
    core dumped
    Fatal Python error
    terminate called after throwing
    aborting with error"""

# One request was refused, and the server is well.
REFUSALS = """maximum context length is
    is longer than the maximum model length"""

MILESTONES = """Model loading took {weights_gib} G
    Loading model weights took {weights_gib} G
    Available KV cache memory: {available_gib} GiB
    KV cache size: {kv_cache_tokens} tokens
    Maximum concurrency for {max_model_len} tokens per request: {max_concurrency}x
    Created mmap file...({mmap_gb} GB)
    max_num_scheduled_tokens is set to {max_num_scheduled_tokens}
    'max_num_batched_tokens': {max_num_batched_tokens}"""
