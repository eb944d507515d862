"""Runs vLLM's GPU worker and model runner on a CPU, with Triton's interpreter."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from emulation import EXPERTS, after, experts, interpreter, release

MEMORY_BYTES = 192 << 30  # an MI300X's, from which vLLM takes its default token budget
COMPUTE_UNITS = 1  # kernels split their work to fill these, and the interpreter runs it in turn
DRAFTING_LANES = 2  # of the workspace. DSpark has one of its own
ONLY_V2 = (0, 34)  # before this release, the first model runner is used. It needs fewer kernels
COMMUNICATOR = (
    "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
)
ATEN = torch.library.Library("aten", "IMPL")


class Idle:
    """A stream or an event. On a CPU, all work is done when its call returns."""

    cuda_stream = 0

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., bool]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _always(True)

    def __enter__(self) -> Idle:
        return self

    def __exit__(self, *error: object) -> None:
        pass


def _always(value: object) -> Callable[..., Any]:
    return lambda *arguments, **options: value


def _in_plain_memory(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def wrapped(
        *arguments: Any, pin_memory: bool = False, device: Any = None, **options: Any
    ) -> Any:
        return make(*arguments, device="cpu" if device == "cuda" else device, **options)

    return wrapped


def _torch_without_a_gpu() -> None:
    cuda, accelerator = torch.cuda, torch.accelerator
    torch.Event = torch.Stream = cuda.Event = cuda.Stream = Idle
    cuda.stream = cuda.current_stream = cuda.default_stream = Idle
    cuda._set_stream_by_id = cuda.synchronize = _always(None)
    cuda.get_device_properties = _always(SimpleNamespace(multi_processor_count=COMPUTE_UNITS))
    cuda.is_current_stream_capturing = _always(False)
    cuda.memory.get_allocator_backend = _always("none")
    cuda.mem_get_info = accelerator.get_memory_info = _always((MEMORY_BYTES, MEMORY_BYTES))
    for name in ("synchronize", "empty_cache", "reset_peak_memory_stats", "set_device_index"):
        setattr(accelerator, name, _always(None))
    accelerator.set_stream, accelerator.current_stream = _always(None), Idle
    accelerator.memory_stats = _always({})
    accelerator.memory_reserved = accelerator.max_memory_allocated = _always(0)
    Tensor.pin_memory, Tensor.is_pinned = lambda tensor: tensor, _always(True)
    for name in ("empty", "zeros", "ones", "full", "tensor", "arange"):
        setattr(torch, name, _in_plain_memory(getattr(torch, name)))
    ATEN.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")


def _platform(rocm: Any) -> None:
    platform = rocm.RocmPlatform
    platform.device_type, platform.dispatch_key = "cpu", "CPU"
    platform.dist_backend, platform.simple_compile_backend = "gloo", "eager"
    for name, value in {
        "device_count": 1,
        "set_device": None,
        "num_compute_units": COMPUTE_UNITS,
        "get_current_memory_usage": 0,
        "is_pin_memory_available": False,
        "get_device_total_memory": MEMORY_BYTES,
        "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
        "get_device_communicator_cls": COMMUNICATOR,
    }.items():
        setattr(platform, name, classmethod(_always(value)))


def _host_memory_is_the_devices(buffers: Any) -> None:
    buffers.is_uva_available = _always(True)


def _keep_triton(importing: Any) -> None:
    """vLLM would put a placeholder in Triton's place, since no GPU driver is active."""
    importing.HAS_TRITON = True


def _sample_in_torch(sampler: Any) -> None:
    """The interpreter cannot run the sampler's kernel, and vLLM has a torch version of it."""
    sampler.HAS_TRITON = False


def _pass_for_gpu_tensors(operators: Any) -> None:
    """The sparse attention's launchers assert that their tensors are on a GPU."""

    def pretending(launch: Callable) -> Callable:
        def wrapped(*arguments: Any, **options: Any) -> Any:
            Tensor.is_cpu = False
            try:
                return launch(*arguments, **options)
            finally:
                del Tensor.is_cpu

        return wrapped

    for name in ("rocm_sparse_attn_prefill", "rocm_sparse_attn_decode"):
        if hasattr(operators, name):
            setattr(operators, name, pretending(getattr(operators, name)))


def _worker(module: Any) -> None:
    def init_device(worker: Any) -> None:
        worker.device, config = torch.device("cpu"), worker.vllm_config
        if getattr(worker, "use_v2_model_runner", release() >= ONLY_V2):
            from vllm.v1.worker.gpu.model_runner import GPUModelRunner
        else:
            from vllm.v1.worker.gpu_model_runner import GPUModelRunner
        module.init_worker_distributed_environment(
            config, worker.rank, worker.distributed_init_method, worker.local_rank, "gloo"
        )
        worker.init_snapshot = module.MemorySnapshot(device=worker.device)
        lanes = [DRAFTING_LANES] if hasattr(module, "_num_workspace_lanes") else []
        module.init_workspace_manager(worker.device, 1, *lanes)
        worker.model_runner = GPUModelRunner(config, worker.device)
        # A whole batch would take minutes, and a CPU has no memory to profile or kernel to compile.
        worker.model_runner.profile_run = _always(None)

    module.Worker.init_device = init_device
    module.warmup_kernels = _always(None)


def install() -> None:
    if release() < ONLY_V2:
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
    interpreter.install()
    _torch_without_a_gpu()
    after("vllm.triton_utils.importing")(_keep_triton)
    after("vllm.v1.worker.gpu.buffer_utils")(_host_memory_is_the_devices)
    after("vllm.platforms.rocm")(_platform)
    after("vllm.v1.attention.ops.rocm_aiter_mla_sparse")(_pass_for_gpu_tensors)
    after("vllm.v1.sample.ops.topk_topp_sampler")(_sample_in_torch)
    after("vllm.v1.worker.gpu_worker")(_worker)
    after(EXPERTS)(experts.in_torch)
