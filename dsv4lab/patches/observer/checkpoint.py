"""The checkpoint's weights in float32, read from disk one matrix at a time, and its formulas.

A product of FP8 weights also rounds its input to FP8. So such references work on *variants*: a
tensor whose first axis has the exact value, and then the value under three such roundings. Their
gaps show how much error a sound engine may have.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..runtime import mla_cache, qnorm_rope

FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
FP8_BLOCK = 128
SCALE_FACTORS = (1.0, 1.26, 1.59)  # each gives the values other roundings
VARIANTS = 1 + len(SCALE_FACTORS)


def variants_of(x: Tensor) -> Tensor:
    return x.float().expand(VARIANTS, *x.shape)


def product(variants: Tensor, matrix: Tensor) -> Tensor:
    """x W^T, exactly and with x rounded to FP8 in groups of 128."""
    groups = variants[1:].unflatten(-1, (-1, FP8_BLOCK))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)
    scales = (peaks / mla_cache.FP8_MAX).log2().ceil().exp2()
    for scale, factor in zip(scales, SCALE_FACTORS, strict=True):
        scale *= factor
    rounded = (groups / scales).to(torch.float8_e4m3fn).float() * scales
    return torch.cat([variants[:1], rounded.flatten(-2)]) @ matrix.mT


class Checkpoint:
    """`config` is the model's config.json with the launch's overrides, before vLLM changes it."""

    def __init__(self, model_config: Any, device: torch.device) -> None:
        folder = Path(model_config.model)
        self.device = device
        self.config = model_config.hf_config.to_dict()
        self.config |= json.loads((folder / "config.json").read_bytes())
        self.config |= model_config.hf_overrides or {}
        self._files: dict[str, Any] = {}
        for path in sorted(folder.glob("*.safetensors")):
            file: Any = safe_open(path, "pt")
            self._files |= dict.fromkeys(file.keys(), file)
        self._fp4 = torch.tensor([*FP4, *(-value for value in FP4)], device=device)

    def has(self, name: str) -> bool:
        return name in self._files

    def stored(self, name: str) -> Tensor:
        """A tensor as the file has it. It is mapped, so only the rows that are used are read."""
        if not self.has(name):
            raise LookupError(f"the checkpoint has no tensor {name}")
        return self._files[name].get_tensor(name)

    def values(self, name: str) -> Tensor:
        return self.stored(name).to(self.device).float()

    def matrix(self, name: str) -> Tensor:
        """A layer's weights, from bfloat16, from FP8 in blocks, or from MXFP4."""
        weights = self.stored(f"{name}.weight").to(self.device)
        if weights.element_size() > 1:
            return weights.float()
        scales = self.stored(f"{name}.scale")
        if scales.element_size() == 1:
            scales = mla_cache.power_of_two(scales.view(torch.uint8).to(self.device))
        scales = scales.to(self.device).float()
        if weights.is_floating_point():
            values = weights.float()
        else:  # two values in each byte, the low half first
            codes = weights.view(torch.uint8).int()
            values = self._fp4[torch.stack([codes & 15, codes >> 4], -1)].flatten(1)
        rows, columns = scales.shape
        blocks = values.view(rows, len(values) // rows, columns, -1)
        return blocks.mul_(scales[:, None, :, None]).view(values.shape)

    def normalise(self, x: Tensor, name: str | None = None) -> Tensor:
        """The RMS norm, with the weights of that name if it has any."""
        normalised = qnorm_rope._normalise(x, self.config["rms_norm_eps"])
        return normalised * self.values(f"{name}.weight") if name else normalised

    def speeds(self, compressed: bool) -> Tensor:
        """RoPE's angle for each position. Only layers with a compressor have YaRN."""
        theta = self.config["compress_rope_theta" if compressed else "rope_theta"]
        width = self.config["qk_rope_head_dim"]
        pairs = torch.arange(width // 2, device=self.device, dtype=torch.float32)
        speeds = 1 / theta ** (2 * pairs / width)
        yarn = self.config["rope_scaling"]
        if not (compressed and yarn):
            return speeds
        turns = yarn["original_max_position_embeddings"] / (2 * math.pi)
        fast = math.floor(width / 2 * math.log(turns / yarn["beta_fast"], theta))
        slow = math.ceil(width / 2 * math.log(turns / yarn["beta_slow"], theta))
        ramp = ((pairs - fast) / (slow - fast)).clamp(0, 1)
        return speeds * (1 - ramp) + speeds / yarn["factor"] * ramp


def rotate(x: Tensor, positions: Tensor, speeds: Tensor) -> Tensor:
    """RoPE. `positions` has an axis for each of x's but the last, or broadcasts to them."""
    angles = positions[..., None].float() * speeds
    return qnorm_rope._rotate(x, torch.cat([angles.cos(), angles.sin()], -1))
