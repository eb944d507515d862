"""Failures of kernels, builds and GPUs."""

from dsv4lab.serving.diagnosis.kinds.kind import Kind

KERNELS = (
    Kind(
        "gpu_memory_fault",
        "A kernel touched bad memory; more memory will not help. Try enforce-eager, "
        "no speculation, "
        "another backend, or an image that is known to work. Check `dsv4lab patch status`.",
        """Memory access fault by GPU
        HSA_STATUS_ERROR_EXCEPTION
        HSA_STATUS_ERROR_MEMORY_FAULT
        MEMORY_APERTURE_VIOLATION
        attempted to access memory beyond the largest legal address
        operation resulted in a hardware exception
        illegal memory access
        ErrorIllegalAddress
        error: misaligned address
        HW Exception by GPU""",
        "by GPU node-{gpu_node}",
    ),
    Kind(
        "kernel_import",
        "A kernel package is missing, switched off or failed to build. "
        "Install the version that this "
        "vLLM pins, set VLLM_ROCM_USE_AITER=1, and clear AITER's JIT folder. For tilelang on ROCm, "
        "build the patches instead.",
        """tilelang is required
        No module named 'tilelang
        No module named 'aiter
        No module named 'deep_gemm
        No module named 'vllm.third_party.deep_gemm
        No module named 'triton_kernels
        No module named 'flydsl
        ' from 'aiter
        ' from 'deep_gemm
        ' from 'tilelang
        module 'aiter...has no attribute
        requires DeepGEMM
        DeepGEMM backend is not available
        DeepGEMM is not available
        DeepGEMM backend is unavailable
        requires a DeepGEMM build
        ROCm custom op requires ROCm Aiter
        is only supported on AITER
        indexer ROCm...requires AITER
        [aiter] build [...failed
        [aiter] failed jit build
        [aiter] failed build jit
        Error building extension 'module_
        Permission denied: '...aiter/jit
        aiter/jit/...undefined symbol
        deep_gemm...undefined symbol
        tilelang...undefined symbol
        libtilelang...cannot open shared object""",
    ),
    Kind(
        "abi_mismatch",
        "vLLM's compiled modules do not match this torch or ROCm. "
        "Install vLLM and torch as a matched "
        "pair, or use the image.",
        """undefined symbol:
        '_OpNamespace' '_C...object has no attribute
        '_OpNamespace' '_rocm_C' object has no attribute
        '_OpNamespace' '_moe_C' object has no attribute
        No module named 'vllm._C
        No module named 'vllm._rocm_C
        operator torchvision::nms does not exist
        ImportError: lib...cannot open shared object file
        version `GLIBCXX_...not found""",
    ),
    Kind(
        "fp8_dtype",
        "A kernel cannot take this FP8 type. Build the patches (notebook 04) or upgrade vLLM. Then "
        "check the answers, because a mix-up of FP8 formats can be silent.",
        """not implemented for 'Float8_
        KeyError: 'float8_
        failed with error ''float8_
        type fp8e...not supported in this architecture
        Unsupported conversion from 'f8
        Unsupported conversion from f8
        Error: Unsupported...dtype...float8_
        Error: Expected...float8_e4m3fnuz
        Float8_e4m3fn is only supported
        is not supported on this...fp8e4
        Promotion for Float8 Types is not supported""",
    ),
    Kind(
        "moe_backend",
        "No expert kernel fits. Try moe-backend auto, or triton_unfused on gfx942, "
        "and look for stale "
        "AITER variables. VLLM_LOGGING_LEVEL=DEBUG shows why each backend refuses.",
        """does not support the deployment configuration
        MoE backend supports the deployment configuration
        moe_backend=...does not support activation
        does not support this MoE deployment
        Unsupported mxfp4_backend
        Unsupported FP8 MoE backend
        moe_backend=...is not supported for""",
        rank=0,
    ),
    Kind(
        "kernel_shared_memory",
        "A Triton tile is larger than the GPU's on-chip memory; this is not /dev/shm. "
        "Update AITER, "
        "build the patch mqa_tile_size, or change the backend.",
        """out of resource: shared memory
        local memory (...exceeds limit""",
        """Required: {required_bytes}
        Hardware limit: {limit_bytes}
        local memory ({required_bytes}) exceeds limit ({limit_bytes})""",
    ),
    Kind(
        "unsupported_gpu",
        "This kernel does not exist for this GPU. Turn its path off, as VLLM_ROCM_USE_AITER_MLA=0 "
        "does, or use a build for this card.",
        """Unsupported architecture
        requires gfx9
        only supported on gfx9
        no kernel image is available
        invalid device function
        hipErrorNoBinaryForGpu
        HSA_STATUS_ERROR_INVALID_ISA
        is not supported for the current GPU
        is only supported on Hopper
        is only supported on SM
        GPU archs of...is invalid or not supported""",
    ),
    Kind(
        "no_gpu",
        "The process sees no GPU. Pass /dev/kfd and /dev/dri, join the video and render groups, "
        "check "
        "the *_VISIBLE_DEVICES variables, and check that torch is a ROCm build.",
        """No HIP GPUs are available
        No CUDA GPUs are available
        Failed to infer device type
        Found no NVIDIA driver
        Torch not compiled with CUDA enabled
        no ROCm-capable device is detected
        no CUDA-capable device is detected
        hipErrorNoDevice
        Unable to open /dev/kfd
        0 active drivers ([])""",
    ),
)
