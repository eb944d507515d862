"""Writes the canary's reference, from transformers in float32.

For the needles it is the miniature's logprobs, and for the probes the tiny canary's gauge.

Run it in the `transformers` engine's interpreter, from the repository's root:

    PYTHONPATH=.:$(echo .venv/lib/*/site-packages) ENGINE/bin/python scripts/canary_reference.py

With `--check FOLDER` it writes nothing. It loads the canary in FOLDER into transformers, and prints
how far that lies from the stored reference, which is the rounding of its weights alone.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from dsv4lab.base import files
from dsv4lab.experiments.canary import needles, probes
from dsv4lab.experiments.canary.needles import Needle
from dsv4lab.experiments.canary.probes import Probe
from dsv4lab.server.weights import canary
from dsv4lab.server.weights.canary import widening

COUNTS = {300: 4, 1000: 4, 2000: 4, 4000: 12}  # needles of each length
DEPTHS = (0.05, 0.3, 0.55, 0.2)
KEPT = 20  # tokens at each step
FP4 = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
TOKENIZER = Tokenizer.from_str(json.dumps(canary.tokenizer()))


def load(weights: dict[str, torch.Tensor], config: dict, topk: int) -> torch.nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
        Path(folder, "config.json").write_text(json.dumps(config | {"index_topk": topk}))
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
    assert not any(report.values()), report
    return model.eval()


def miniature(topk: int) -> torch.nn.Module:
    """With the rotary speeds that it has in the canary, where YaRN moves the slow ones."""
    folder = canary.MINIATURE
    weights = load_file(folder / "backbone.safetensors")
    weights |= load_file(folder / "sound" / "indexer.safetensors")
    model = load(weights, json.loads((folder / "sound" / "config.json").read_text()), topk)
    speeds = torch.tensor(widening.rotary_speeds(canary.CONFIG, compressed=True)[1])
    for module in model.modules():
        if hasattr(module, "compress_inv_freq"):
            module.compress_inv_freq.copy_(speeds)
    return model


def dequantised(folder: Path, topk: int) -> torch.nn.Module:
    shards = folder.glob("*.safetensors")
    stored = {name: values for shard in shards for name, values in load_file(shard).items()}
    weights = {}
    for name, values in stored.items():
        scale = stored.get(name.removesuffix(".weight") + ".scale")
        if scale is not None:
            scale = (scale.view(torch.uint8).float() - 127).exp2()
            if values.dtype == torch.int8:
                codes = values.view(torch.uint8).long()
                values = FP4[torch.stack([codes & 15, codes >> 4], -1).flatten(1)]
                values = values * scale.repeat_interleave(32, 1)
            else:
                values = values.float() * torch.kron(scale, torch.ones(128, 128))
        if not name.endswith(".scale"):
            weights[name] = values.float() if values.is_floating_point() else values
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    return load(weights, config, topk)


def logprobs(model: torch.nn.Module, needle: Needle | Probe) -> list[dict[str, float]]:
    """The likeliest tokens at each step of the right answer."""
    ids = TOKENIZER.encode(needle.prompt).ids + [int(token) for token in needle.answer[:-1]]
    cache, parts = None, []
    for piece in torch.tensor([ids]).split(256, 1):
        result = model(piece, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        parts.append(result.logits[0])
    best = torch.cat(parts)[-len(needle.answer) :].log_softmax(-1).topk(KEPT)
    return [
        {str(id): round(value, 3) for id, value in zip(ids, values, strict=True)}
        for ids, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def draw(length: int, number: int) -> Needle:
    """The needles of one length have each remainder of their token count by four."""
    needle = Needle(length, length + number, 6 * length, DEPTHS[number % 4], 0, [], {})
    while True:
        count = len(TOKENIZER.encode(needle.prompt).ids)
        if count <= length and count % 4 == (number + number // 4) % 4:
            break
        needle = replace(needle, filler_bytes=needle.filler_bytes - max(2, 4 * (count - length)))
    answer = [*TOKENIZER.encode(needle.task.passkeys[0]).ids, canary.CONFIG["eos_token_id"]]
    return replace(needle, prompt_tokens=count, answer=list(map(str, answer)))


def write() -> None:
    models = {topk: miniature(topk) for topk in (needles.OWN_TOPK, needles.LOW_TOPK)}
    lines = []
    for needle in (draw(length, n) for length, count in COUNTS.items() for n in range(count)):
        found = {str(topk): logprobs(model, needle) for topk, model in models.items()}
        for steps in found.values():
            assert [next(iter(step)) for step in steps] == needle.answer, needle
        lines.append(json.dumps(asdict(replace(needle, logprobs=found)), separators=(",", ":")))
    needles.REFERENCE.write_text('{"needles": [\n' + ",\n".join(lines) + "\n]}\n")


def write_gauges() -> None:
    gauges = {}
    with tempfile.TemporaryDirectory() as folder:
        canary.write("canary-tiny", Path(folder))
        for topk in (needles.OWN_TOPK, needles.LOW_TOPK):
            model, gauges[topk] = dequantised(Path(folder), topk), {}
            for probe in probes.chosen(topk, max(COUNTS)):
                steps = logprobs(model, probe)
                assert [next(iter(step)) for step in steps] == probe.answer, probe
                gauges[topk][probe.token] = [round(probes.gauge(step), 3) for step in steps]
    files.write_json(probes.REFERENCE, gauges)


def check(folder: Path, every: int) -> None:
    for topk in (needles.OWN_TOPK, needles.LOW_TOPK):
        model = dequantised(folder, topk)
        for needle in needles.every()[::every]:
            steps = logprobs(model, needle)
            tokens = [next(iter(step)) for step in steps]
            error = fmean(needles.step_errors(needle, topk, tokens, steps))
            place = {"index_topk": topk, "tokens": len(TOKENIZER.encode(needle.prompt).ids)}
            print(json.dumps(place | {"found": tokens == needle.answer, "top5_error": error}))
        for probe in probes.chosen(topk, 256):
            steps = logprobs(model, probe)
            facts = probe.judge(topk, [next(iter(step)) for step in steps], steps)[1]
            print(json.dumps({"index_topk": topk, "probe": probe.token} | facts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", type=Path, metavar="FOLDER")
    parser.add_argument("--every", type=int, default=1, help="Check only every n-th needle.")
    args = parser.parse_args()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if args.check:
        check(args.check, args.every)
    else:
        write()
        write_gauges()
