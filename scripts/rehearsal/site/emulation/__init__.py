"""Makes vLLM take its own gfx942 path on a CPU or an NVIDIA GPU.

vLLM's Python and Triton code runs as it is. Only what needs an AMD GPU is replaced: AITER, and
the compiled operators that a ROCm build has. ../../differences.py lists all that is replaced.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import version
from types import ModuleType
from typing import Any

Hook = Callable[[Any], None]
MakeLoader = Callable[[str, str], SourceFileLoader]  # from a module's name and path
DEVICE = os.environ.get("REHEARSAL_DEVICE")
COMPILED = ("_C", "_rocm_C", "_moe_C", "_C_stable_libtorch", "_moe_C_stable_libtorch")
EXPERTS = "vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe"
# A drafter imports this only to know a class, and it needs torchvision.
OTHER_MODEL = "vllm.models.minimax_m3.common.sparse_attention"
_hooks: dict[str, list[Hook]] = defaultdict(list)
_loaders: dict[str, MakeLoader] = {}


def after(module: str) -> Callable[[Hook], None]:
    """Registers a function to be called with a module, once that has been imported."""
    return _hooks[module].append


def load_with(module: str, make_loader: MakeLoader) -> None:
    _loaders[module] = make_loader


def release() -> tuple[int, ...]:
    return tuple(map(int, version("vllm").split(".")[:2]))


class _Finder:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name not in _hooks and name not in _loaders:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec:
            if name in _loaders:
                spec.loader = _loaders[name](name, spec.origin)
            execute = spec.loader.exec_module

            def execute_with_hooks(module: ModuleType) -> None:
                execute(module)
                for hook in _hooks[name]:
                    hook(module)

            spec.loader.exec_module = execute_with_hooks
        return spec


def _become_rocm(platforms: Any) -> None:
    for name in COMPILED:
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    sys.modules[OTHER_MODEL] = ModuleType(OTHER_MODEL)
    sys.modules[OTHER_MODEL].MiniMaxM3SparseMetadata = type("MiniMaxM3SparseMetadata", (), {})
    for name in set(platforms.builtin_platform_plugins) - {"rocm"}:
        del platforms.builtin_platform_plugins[name]
    import_module("emulation.operators").install()
    import_module(f"emulation.on_{DEVICE}").install()
    if fault := os.environ.get("REHEARSAL_FAULT"):
        import_module("emulation.faults").plant(fault)


def _use_vllms_own_prefill(sparse: Any) -> None:
    sparse._can_use_aiter_pa_prefill_sparse = lambda *tensors: False


def _compile_kernels_when_used(worker: Any) -> None:
    """vLLM's warm-up is for every model, and needs torchvision and more of AITER."""
    worker.kernel_warmup = lambda *arguments, **options: None


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    after("vllm.platforms")(_become_rocm)
    after("vllm.v1.attention.ops.rocm_aiter_mla_sparse")(_use_vllms_own_prefill)
    after("vllm.v1.worker.gpu_worker")(_compile_kernels_when_used)
    import_module("emulation.probes").install()
