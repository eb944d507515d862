"""Which of a shell's variables matter, by their names. There are three lists, for three uses."""

import re

# Those that a report on the machine shows.
REPORTED = re.compile(
    r"(VLLM|AITER|HIP|HSA|ROCM|ROCR|CUDA|NCCL|RCCL|TRITON|TORCH|PYTORCH|HF|MODELSCOPE|OMP|DSV4LAB)_"
    r"|(MODEL_ID|MODEL_DIR|RUN_MODEL_DIR|REPRO_DIR|SERVED_MODEL_NAME|MAX_MODEL_LEN|TOPKS)$"
    r"|(?i:https?|all|no)_(?i:proxy)$"
    r"|(PYTHONPATH|LD_LIBRARY_PATH|LD_PRELOAD)$"
)

# Those that a run is tied to, since they can change what the engine computes.
OF_THE_STACK = re.compile(
    r"(VLLM|AITER|HIP|HIPBLASLT|HSA|ROCM|ROCR|ROCBLAS|TENSILE|MIOPEN|RCCL|NCCL|AMD|AMDGCN|GPU|CK"
    r"|FLYDSL|TRITON|TORCH|TORCHDYNAMO|TORCHINDUCTOR|PYTORCH|ATEN|CUDA|CUBLAS|CUDNN|FLASHINFER|OMP"
    r"|MKL|ONEDNN|DNNL|TRANSFORMERS|SAFETENSORS|DSV4LAB_EMULATED)(_|$)"
    r"|(PYTHONPATH|LD_LIBRARY_PATH|LD_PRELOAD)$"
)
# Less these, which say where a process runs, logs and caches. They differ from shell to shell.
OF_THE_SHELL = re.compile(
    r"(PYTEST|XDG|CONDA|RAY|OTEL|HF|AWS|KUBERNETES|MODELSCOPE|PIP|UV)(_|$)"
    r"|(HOME|PATH|PWD|USER|SHELL|TERM|LANG|TMPDIR|HOSTNAME|CI|BRANCH|COLUMNS|DO_NOT_TRACK)$"
    r"|.*(_VISIBLE_DEVICES|_COLOR|_CACHE_DIR|_CACHE_ROOT|_PORT|_HOST_IP|_USAGE_STATS|_PROXY)$"
    r"|.*(_LOGGING|_LOG_LEVEL|_VERBOSITY|NCCL_DEBUG)",
    re.IGNORECASE,
)

# Those that a bundle carries to another machine.
STEERING = re.compile(r"(VLLM|AITER|HSA|HIP|HIPBLASLT|ROCBLAS|NCCL|RCCL|TORCH|PYTORCH|TRITON)_\w+")
# Less these, which mean nothing there.
OF_ONE_MACHINE = re.compile(r"_(VISIBLE_DEVICES|IP|IFNAME|HCA|PORT|PATH|DIR|ROOT|HOME)$")
