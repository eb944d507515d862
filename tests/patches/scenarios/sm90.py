"""A driver with which Triton compiles each launched kernel for an H100, and runs none."""

from types import SimpleNamespace

import torch
from emulation import on_cuda
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

SHARED_BYTES = 227 * 1024
CARD = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=SHARED_BYTES)
built = []


def install():
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    torch.cuda.get_device_properties = lambda device: CARD
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    on_cuda.install()
    run = JITFunction.run

    def compile_only(kernel, *arguments, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_BYTES
        built.append(compiled.name)

    JITFunction.run = compile_only
