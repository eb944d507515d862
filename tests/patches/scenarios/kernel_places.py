"""In an emulated vLLM with every kernel on, each replaced function runs ours, and is right."""

import json
import os
from dataclasses import replace
from unittest import mock

import kernel_rig
from runtime.fast import trial
from triton.runtime.interpreter import InterpretedFunction

HOOKS = json.loads(os.environ["HOOKS"])


def launched(function, name, shape):
    """Its distance from the reference, and the modules of the Triton kernels that it ran."""
    run = InterpretedFunction.run
    with mock.patch.object(InterpretedFunction, "run", autospec=True, side_effect=run) as seen:
        error = trial.error_of(function, name, shape)
    return error, {call.args[0].fn.__module__.rpartition(".")[0] for call in seen.call_args_list}


def in_its_place(name):
    file, target, launcher, _ = HOOKS[name]
    with trial.as_in_a_worker() as fnuz:
        adapted = launcher.startswith("adapters.")
        switched = trial.find(file, target)
        error, modules = launched(switched, name, kernel_rig.small(adapted=adapted, fnuz=fnuz))
        assert fnuz and error < trial.TOLERANCE and modules == {"vllm._dsv4lab.fast"}
        rough = kernel_rig.small(rough=True, adapted=adapted, fnuz=fnuz)
        assert trial.error_of(switched, name, rough) < trial.TOLERANCE
        if name == "sparse_decode" and adapted:  # it rotates no row back, and says so
            assert trial.build(name, rough).call(switched) == 0
            assert trial.error_of(switched, name, replace(rough, topk=0)) < trial.TOLERANCE
        if name == "insert" and adapted:
            *first, heads, eps, per_page = trial.build(name, rough).args
            padded = switched(*first, heads + 3, eps, per_page)
            assert padded.shape[1] == heads + 3 and not padded[:, heads:].any()
        shape = kernel_rig.small(adapted=adapted, fnuz=fnuz)
        if name.startswith("mhc"):
            shape = replace(shape, hidden=768)  # the least that AITER's mHC takes
        with mock.patch("torch.compiler.is_compiling", lambda: True):  # which leaves ours out
            stock = launched(switched, name, shape)
        assert stock[0] < trial.TOLERANCE
        # These wheels have no AITER, so below the switch lies our 64-bit kernel, and never AITER's.
        taken_over = name == "indexer_decode" and adapted
        assert ("vllm._dsv4lab.fast" in stock[1]) == taken_over


kernel_rig.for_each_kernel(globals(), in_its_place)
for name in kernel_rig.KERNELS.keys() - HOOKS.keys():
    del globals()[f"scenario_{name}"]
