"""Makes vLLM 0.20.1 believe in a gfx942 while its tensors stay on the CPU. Import this first."""

import os
import sys
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, interpreter, jit

compiled = set()


def _convert(values, source, target, _rounding):
    """The interpreter's own narrowing truncates, and loses the carry when it rounds."""
    types = {
        tl.float32: (torch.float32, np.int32, torch.int32),
        tl.bfloat16: (torch.bfloat16, np.int16, torch.int16),
        tl.float8e4nv: (torch.float8_e4m3fn, np.uint8, torch.uint8),
    }
    floats = torch.from_numpy(values.view(types[source][1]).copy()).view(types[source][0])
    return floats.to(types[target][0]).view(types[target][2]).numpy()


def _compile_only(kernel, *args, grid, warmup, run=jit.JITFunction.run, **options):
    assert run(kernel, *args, grid=grid, warmup=True, **options).asm["hsaco"]
    compiled.add(kernel.fn.__name__)


if os.environ.get("TRITON_INTERPRET"):
    interpreter._convert_float = _convert
else:
    target = GPUTarget("hip", "gfx942", 64)
    driver.set_active(mock.Mock(get_current_target=lambda: target))
    driver.active.get_current_device = lambda: 0
    jit.JITFunction.run = _compile_only
    # No kernel runs, so what one would have written has to be usable as an index.
    torch.empty, torch.empty_like = torch.zeros, torch.zeros_like

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # with which vLLM accepts a Triton that has no driver
os.environ["VLLM_ROCM_USE_SKINNY_GEMM"] = "0"  # a compiled kernel that ROCm does have
sys.modules["amdsmi"] = mock.MagicMock(AmdSmiException=OSError, __spec__=None)
sys.modules["amdsmi"].amdsmi_get_gpu_asic_info.return_value = {"target_graphics_version": "gfx942"}
torch.cuda.Event = torch.accelerator.empty_cache = mock.Mock
torch.Tensor.pin_memory = lambda tensor: tensor
torch.set_num_threads(1)
torch.set_grad_enabled(False)


def _install_platform():
    import vllm.platforms
    from vllm.platforms.rocm import RocmPlatform

    class Platform(RocmPlatform):
        device_type = "cpu"
        dispatch_key = "CPU"
        num_compute_units = classmethod(lambda cls, device_id=0: 304)

    vllm.platforms.current_platform = Platform()


_install_platform()
