"""The `experts` kernel on weights that vLLM has laid out with a real `triton_kernels`."""

import functools
import os

import kernel_rig
from runtime.fast import adapters, trial


def scenario_vllm_found_the_intended_triton_kernels():
    from vllm.utils.import_utils import get_triton_kernels_version

    assert get_triton_kernels_version() == os.environ["GENERATION"]


def scenario_the_adapter_agrees_with_the_reference():
    tile = kernel_rig.KERNELS["experts"]["tiles"][0]
    ours = functools.partial(adapters.unfused_experts, tile)
    with trial.as_in_a_worker():
        for rough in (False, True):
            shape = kernel_rig.small(adapted=True, rough=rough)
            assert trial.error_of(ours, "experts", shape) < trial.TOLERANCE
