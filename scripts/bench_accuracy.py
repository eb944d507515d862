"""What does the fingerprint see, and does it raise false alarms? On real vLLM with `cpu`.

    .venv/bin/python scripts/bench_accuracy.py

Each case is a new run and a new start of the server, compared with the first. Weights are rounded
to the nearest level in groups of 64, in every layer's matrices, and are then served as before.
"""

from __future__ import annotations

import argparse
import contextlib
import shutil
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

from dsv4lab import profile
from dsv4lab.client import background, logprobs
from dsv4lab.experiments import stats
from dsv4lab.experiments.accuracy import fingerprint
from dsv4lab.lab import Lab
from dsv4lab.runs import Run
from dsv4lab.server import engines, weights

GROUP = 64  # divides both of SmolLM2's widths
BFLOAT16 = {"engine.flags.dtype": "bfloat16"}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}


def rounded(source: Path, folder: Path, bits: int) -> dict[str, object]:
    """Write the model with rounded weights, and return the settings that serve it."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(".*"))
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and ".layers." in name:
            groups = tensor.astype(np.float32).reshape(-1, GROUP)
            step = np.abs(groups).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1) + 1e-12
            levels = np.round(groups / step) * step
            tensors[name] = levels.reshape(tensor.shape).astype(tensor.dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return {"model": {"source": "local", "dir": str(folder), "revision": None}}


def take(settings: dict[str, object], others: int) -> fingerprint.Fingerprint:
    loaded = profile.load("cpu", {"patches.enable": [], **settings})
    lab = Lab(Run.create(loaded), loaded, "accuracy")
    try:
        busy = background.load(lab.endpoint, logprobs.OTHER_TRAFFIC, others)
        began = time.monotonic()
        with busy if others else contextlib.nullcontext():
            taken = fingerprint.take(lab)
    finally:
        lab.release()
    alone = [r for r in lab.run.records.of("fingerprint") if r["asking"] == "alone"]
    tokens = sum(r["prompt_tokens"] - r["cached_tokens"] + r["completion_tokens"] for r in alone)
    print(f"{tokens} tokens computed a pass; both took {time.monotonic() - began:.0f} s")
    assert taken
    return taken


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restarts", type=int, default=5, help="with other traffic, and without")
    restarts, base = parser.parse_args().restarts, profile.load("cpu")
    engines.ensure(base.engine)
    source, rows, met = Path(weights.fetch(base.model)["folder"]), [], True
    with tempfile.TemporaryDirectory() as folder:
        first = take({}, 0)
        cases = [("4-bit weights", rounded(source, Path(folder, "4"), 4), 0, True)]
        cases += [("8-bit weights", rounded(source, Path(folder, "8"), 8), 0, None)]
        cases += [("n-gram speculation", {"engine.flags.speculative-config": DRAFTS}, 0, False)]
        cases += [
            ("a restart", {}, 0, False),
            ("a restart, 3 other streams", {}, 3, False),
        ] * restarts
        cases += [("bfloat16", BFLOAT16, 0, None), ("bfloat16 restarted", BFLOAT16, 3, False)]
        for name, settings, others, expected in cases:
            taken = take(settings, others)
            parts = fingerprint.compare(first, taken)
            changed = sum(part.verdict == stats.CHANGED for part in parts)
            met = met and expected in (None, bool(changed))
            distances = " / ".join(f"{part.distance or 0:.2g}" for part in parts)
            rows.append(f"| {name} | {distances} | {fingerprint.noise(taken):.2g} | {changed} |")
            print(rows[-1], flush=True)
            first = taken if name == "bfloat16" else first
    print(f"\n| Case | {' / '.join(part.part for part in parts)} | Noise | Parts changed |")
    print("|---|---|---|---|", *rows, sep="\n")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
