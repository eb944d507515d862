"""Runs the patches' kernel and stream scenarios on a real GPU, stock and then patched.

    .venv/bin/python scripts/gpu_patch_check.py export FOLDER   # fetches the wheels; needs no GPU
    python scripts/gpu_patch_check.py run FOLDER                # needs only torch and Triton

The folder holds a few of vLLM's own files, so keep it out of version control.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent / "tests"
FILES = {
    "0.20.1": (
        "third_party/triton_kernels/tensor_details/bitmatrix.py",
        "v1/kv_offload/worker/cpu_gpu.py",
    ),
    "0.26.0": (
        "model_executor/layers/fused_moe/experts/gpt_oss_triton_kernels_moe.py",
        "models/deepseek_v4/common/ops/fused_compress_quant_cache.py",
        "v1/attention/ops/rocm_aiter_mla_sparse.py",
        "v1/kv_offload/cpu/gpu_worker.py",
        "v1/worker/gpu/sample/gumbel.py",
        "v1/worker/gpu/spec_decode/dspark/speculator.py",
    ),
}
MODULES = ("routing_lanes", "indexer_keys", "draft_draws", "offload_race")


def export(folder):
    sys.path[:0] = [str(TESTS), str(TESTS / "patches")]
    import harness
    import wheels

    for version, paths in FILES.items():
        for kind, tree in (("stock", wheels.vllm(version)), ("patched", harness.patched(version))):
            for path in paths:
                copy = folder / kind / version / "vllm" / path
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(tree / "vllm" / path, copy)


def failure(scenario, trees):
    os.environ["TREES"] = json.dumps({version: str(trees / version) for version in FILES})
    try:
        scenario()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def run(folder):
    sys.path.insert(0, str(TESTS / "patches" / "scenarios"))
    import torch
    import triton

    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. The test suite runs the same scenarios on a CPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    failed = False
    for module in map(__import__, MODULES):
        for name, scenario in vars(module).items():
            if name.startswith("scenario_"):
                stock, patched = (failure(scenario, folder / kind) for kind in ("stock", "patched"))
                print(f"{name}\n  stock:   {stock or 'passes'}\n  patched: {patched or 'passes'}")
                failed |= patched is not None
    sys.exit(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=("export", "run"))
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    {"export": export, "run": run}[arguments.step](arguments.folder.absolute())
