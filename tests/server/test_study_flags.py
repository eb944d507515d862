"""The GPU profiles' launch commands, read by the argument parser of the studies' own vLLM."""

import json
import os
import subprocess

import pytest
import wheels

from dsv4lab import profile
from dsv4lab.server import launch, weights

PARSE = """
import json, sys, vllm
from vllm.platforms import current_platform
type(current_platform).device_type = "cpu"
from vllm.entrypoints.openai.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser
args = make_arg_parser(FlexibleArgumentParser()).parse_args(sys.argv[1:])
validate_parsed_serve_args(args)
print(json.dumps(vars(args) | {"version": vllm.__version__}, default=str))
"""


def parsed(name, version):
    path = os.pathsep.join(map(str, (wheels.vllm(version), wheels.unpacked("gguf==0.17.1"))))
    arguments = [
        word for word in launch.command(profile.load(name), "python").argv[3:] if word != "serve"
    ]
    done = subprocess.run(
        [wheels.engine_python(), "-c", PARSE, *arguments],
        env=os.environ | {"PYTHONPATH": path, "VLLM_TARGET_DEVICE": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_dsw_carries_the_studys_settings():
    expected = {
        "version": "0.20.1",
        "host": "127.0.0.1",
        "port": 8000,
        "served_model_name": ["deepseek-v4-flash-amd-32k"],
        "dtype": "auto",
        "trust_remote_code": True,
        "kv_cache_dtype": "fp8",
        "block_size": 256,
        "tokenizer_mode": "deepseek_v4",
        "tool_call_parser": "deepseek_v4",
        "reasoning_parser": "deepseek_v4",
        "enable_auto_tool_choice": True,
        "max_model_len": 32768,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 16384,
        "gpu_memory_utilization": 0.9,
        "enforce_eager": True,
        "async_scheduling": True,
        "disable_hybrid_kv_cache_manager": False,
        "moe_backend": "triton",
        "disable_uvicorn_access_log": True,
    }
    args = parsed("dsw", "0.20.1")
    assert {name: args[name] for name in expected} == expected
    assert profile.load("dsw").model.overrides == {"index_topk": 4096}


@pytest.mark.slow
def test_mi300x_carries_the_studys_settings():
    args = parsed("mi300x", "0.26.0")
    expected = {
        "model_tag": str(weights.tree_location(profile.load("mi300x").model)),
        "max_model_len": 262144,
        "kv_cache_memory_bytes": 20_000_000_000,
        "kv_offloading_size": 96,
        "kv_offloading_backend": "native",
        "max_num_seqs": 64,
        "max_num_batched_tokens": 2048,
        "long_prefill_token_threshold": 1024,
        "linear_backend": "auto",
        "generation_config": "vllm",
        "speculative_config": {
            "method": "dspark",
            "num_speculative_tokens": 7,
            "draft_sample_method": "probabilistic",
            "rejection_sample_method": "block",
        },
    }
    assert {name: args[name] for name in expected} == expected
