"""Compiles every tile of every kernel for an AMD GPU, at the real widths. That needs no GPU."""

import os
from types import SimpleNamespace

import kernel_rig
import triton
from runtime.fast import cases, trial
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

GPU = os.environ["GPU"]
SHARED_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10}[GPU]
built, run = [], JITFunction.run
JITFunction.run = lambda *args, **options: built.append(run(*args, **options | {"warmup": True}))
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("hip", GPU, 64),
    )
)


def check(case, name, tile):
    built.clear()
    assert case.call(kernel_rig.ours(name, tile)) is not NotImplemented and built
    for kernel in built:
        assert kernel.asm["hsaco"] and GPU in kernel.asm["amdgcn"]
        assert kernel.metadata.shared <= SHARED_BYTES, (tile, kernel.metadata.shared)


def every_tile(name):
    """Few experts, since all of them would take 3 GB. gfx942 also gets the caches beyond 2 GiB."""
    own, experts = GPU == "gfx942", 8 if name == "experts" else 256
    case = trial.build(name, cases.Shape(5, rough=own, fnuz=own, context=512, experts=experts))
    if name == "sparse_decode":  # a layer with a window alone has a kernel of its own
        alone = trial.build(name, cases.Shape(5, context=512, topk=0))
        check(alone, name, kernel_rig.KERNELS[name]["tiles"][0])
    for tile in kernel_rig.KERNELS[name]["tiles"]:
        check(case, name, tile)
    if name == "experts" and own:  # with triton_kernels 3.8, the exponents lie column by column
        x, up, down, *rest = case.args
        by_column = [(codes, exponents.mT.contiguous().mT) for codes, exponents in (up, down)]
        case.args = [x, *by_column, *rest]
        for tile in kernel_rig.KERNELS[name]["tiles"]:
            check(case, name, tile)


kernel_rig.for_each_kernel(globals(), every_tile)
