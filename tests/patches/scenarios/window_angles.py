"""The angles that vLLM gives each kind of layer, as its own code builds them from one config."""

import ast
import functools
import math
import os
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.testing import assert_close
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.platforms import current_platform

CHANNELS, TRAINED, FACTOR = 64, 512, 16
LONGEST = TRAINED * FACTOR
THETA, COMPRESSED_THETA = 10_000, 160_000
RATIOS = (0, 4, 0, 128, 1)  # a window layer comes before a compressed one, and after it
TREE = Path(os.environ["TREE"], "vllm")


def lines_that_build_it():
    """The statements from the first that names the parameters to the call of get_rope."""
    shared = TREE / "models/deepseek_v4/common/rope.py"
    file = shared if shared.exists() else TREE / "model_executor/models/deepseek_v4.py"
    for function in ast.walk(ast.parse(file.read_text())):
        if isinstance(function, ast.FunctionDef) and "get_rope(" in ast.unparse(function):
            lines = [ast.unparse(line) for line in function.body]
            first = lines.index("rope_parameters = config.rope_parameters")
            last = next(n for n, line in enumerate(lines) if "get_rope(" in line)
            return "\n".join(lines[first : last + 1]).replace("return ", "self.rotary_emb = ")
    raise AssertionError(f"{file} does not call get_rope")


@functools.cache
def tables():
    yarn = {"rope_type": "yarn", "factor": FACTOR, "original_max_position_embeddings": TRAINED}
    config = SimpleNamespace(
        rope_parameters=yarn, rope_theta=THETA, compress_rope_theta=COMPRESSED_THETA
    )
    current_platform.device_type = "cpu"
    found = []
    for ratio in RATIOS:
        layer = {"head_dim": 512, "rope_head_dim": CHANNELS, "compress_ratio": ratio}
        layer["max_position_embeddings"] = LONGEST
        scope = layer | {"self": SimpleNamespace(**layer), "config": config, "get_rope": get_rope}
        with set_current_vllm_config(VllmConfig()):
            exec(lines_that_build_it(), scope)
        found.append(scope["self"].rotary_emb.cos_sin_cache)
    return found


def plain_speeds(theta):
    return theta ** -(torch.arange(0, CHANNELS, 2, dtype=torch.float64) / CHANNELS)


def yarn_speeds(theta):
    """Pairs that turn 32 times in the trained length keep their speed. Under one turn, 1/FACTOR."""

    def pair_that_turns(times):
        return CHANNELS / 2 * math.log(TRAINED / (2 * math.pi * times), theta)

    low, high = math.floor(pair_that_turns(32)), math.ceil(pair_that_turns(1))
    slowed = ((torch.arange(CHANNELS // 2) - low) / (high - low)).clamp(0, 1)
    return plain_speeds(theta) * (1 - slowed + slowed / FACTOR)


def assert_turns(table, speeds):
    angles = torch.arange(LONGEST)[:, None] * speeds
    expected = torch.cat([angles.cos(), angles.sin()], 1).float()
    assert_close(table, expected, atol=2e-3, rtol=0, msg="the angles differ")


def scenario_window_layers_have_plain_rope():
    for ratio, table in zip(RATIOS, tables(), strict=True):
        if ratio <= 1:
            assert_turns(table, plain_speeds(THETA))


def scenario_compressed_layers_have_yarn():
    for ratio, table in zip(RATIOS, tables(), strict=True):
        if ratio > 1:
            assert_turns(table, yarn_speeds(COMPRESSED_THETA))
