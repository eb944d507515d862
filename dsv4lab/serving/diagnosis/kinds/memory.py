"""Failures for lack of memory or disk."""

from dsv4lab.serving.diagnosis.kinds.kind import Kind

MEMORY = (
    Kind(
        "kv_budget",
        "On DeepSeek-V4 lower max-num-batched-tokens first: "
        "most of its cache grows with that flag, "
        "which vLLM's message does not name. `dsv4lab plan` shows what fits. Otherwise lower "
        "max-model-len, or give the cache more memory.",
        """KV cache is needed, which is larger than
        is larger than the maximum number of tokens that can be stored in KV cache
        Cannot auto-fit max_model_len""",
        """max seq len ({max_model_len})
        ({needed_gib} GiB KV cache is needed
        available KV cache memory ({available_gib} GiB
        estimated maximum model length is {estimated_max_model_len}
        stored in KV cache ({kv_cache_tokens})""",
    ),
    Kind(
        "no_kv_memory",
        "Weights and activations left nothing for the cache. Raise gpu-memory-utilization, lower "
        "max-num-batched-tokens, drop the drafter, or add GPUs.",
        """No available memory for the cache blocks
        of CPU memory reserved for it on node""",
    ),
    Kind(
        "gpu_memory_busy",
        "Something else holds the GPU, often an earlier engine. "
        "Find it with rocm-smi --showpids and "
        "stop it, or lower gpu-memory-utilization.",
        """on startup is less than
        is less than desired GPU memory utilization
        less than the engine's budget
        exceed the desired GPU memory utilization
        Error in memory profiling. Initial free memory
        Available memory on node...is less than""",
        """({free_gib}/{total_gib} GiB)
        memory utilization ({gpu_memory_utilization}, {requested_gib} GiB
        process's weights ({gpu_memory_utilization}, {requested_gib} GiB""",
    ),
    Kind(
        "out_of_memory",
        "If it was loading weights, the model does not fit: add GPUs. Later than that, leave more "
        "headroom with a smaller KV pool, token budget or graph capture size.",
        """OutOfMemoryError
        HIP out of memory
        CUDA out of memory
        HIP error: out of memory
        CUDA error: out of memory
        hipErrorOutOfMemory
        cudaErrorMemoryAllocation
        Triton Error [...out of memory
        BLAS_STATUS_ALLOC_FAILED
        not enough GPU memory
        Cuda failure...out of memory
        DefaultCPUAllocator: can't allocate memory
        DefaultCPUAllocator: not enough memory""",
        """Tried to allocate {tried_gib~}
        total capacity of {total_gib~}
        total capacty of {total_gib~}
        of which {free_gib~} is free
        {total_gib~} total capacity
        allocated; {free_gib~} free""",
    ),
    Kind(
        "hsa_out_of_resources",
        "The ROCm runtime had no memory left for itself. Lower kv-cache-memory-bytes or "
        "gpu-memory-utilization, and the prefill chunk. Then test with a long prompt.",
        """HSA_STATUS_ERROR_OUT_OF_RESOURCES
        The runtime failed to allocate the necessary resources""",
        "Available Free mem : {free_mb} MB",
    ),
    Kind(
        "shm_exhausted",
        "/dev/shm is too small, or holds vllm_offload_*.mmap files of dead servers. Remove those, "
        "enlarge it (--shm-size or --ipc=host), or lower kv-offloading-size.",
        """Insufficient space in...MiB required
        Error while creating shared memory segment
        Error while attaching to shared memory segment
        failed to extend /dev/shm
        No space left on device: '/dev/shm
        No space left on device: '/psm_
        unable to write to file </torch_
        insufficient shared memory (shm)
        out of shared memory
        shared_offload_region.py...Bad address
        madvise(...Bad address""",
        """{required_mib} MiB required
        {free_mib} MiB free""",
        rank=0,
    ),
    Kind(
        "disk_full",
        "Free some space, or move the download and compile caches. The weights need 160 to 167 GB.",
        """No space left on device
        Disk quota exceeded
        Not enough free disk space""",
    ),
)
