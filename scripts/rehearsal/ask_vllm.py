"""Asks the vLLM on the path what flags it has, and how it sizes the KV cache.

    python ask_vllm.py QUESTIONS.json ANSWERS.json

It runs in a rehearsal's interpreter. vLLM parses each command line and builds the model with dummy
weights. Its own start-up check is then repeated for each case, and stopped before it allocates.
"""

from __future__ import annotations

import json
import logging
import multiprocessing
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from vllm import logger
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

FIGURES = {
    "estimated_max_model_len": r"estimated maximum model length is (\d+)",
    "needed_gib": r"\(([\d.]+) GiB KV cache is needed",
    "kv_cache_tokens": r"KV cache size: ([\d,]+) tokens",
}
REFUSALS = "KV cache is needed|No available memory for the cache|Cannot auto-fit"
PARSER = FlexibleArgumentParser()
SERVE = ServeSubcommand().subparser_init(PARSER.add_subparsers())


class Enough(BaseException):
    """vLLM has said all that was asked."""


class Heard(logging.Handler):
    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text += record.getMessage()


def stop(*arguments: object) -> None:
    raise Enough


def outcome(core: Any, config: Any, size: Any, case: dict[str, Any]) -> dict[str, Any]:
    """What the start-up check makes of one case. What a case does not name stays as launched."""
    model, scheduler, heard = config.model_config, config.scheduler_config, Heard()
    model.max_model_len = case["length"]
    model.original_max_model_len = -1 if case["auto"] else case["length"]
    scheduler.max_num_batched_tokens = case.get("batched", scheduler.max_num_batched_tokens)
    scheduler.async_scheduling = case.get("async", scheduler.async_scheduling)
    core.model_executor.determine_available_memory = lambda *arguments: [case["bytes"]]
    logger._print_info_once.cache_clear()
    logging.getLogger("vllm").addHandler(heard)
    try:
        size(core, config)
    except Enough:
        found = {"fits": True, "length": model.max_model_len}
    except ValueError as error:
        heard.text = str(error)
        if not re.search(REFUSALS, heard.text):
            raise
        found = {"fits": False}
    logging.getLogger("vllm").removeHandler(heard)
    matches = {name: re.search(pattern, heard.text) for name, pattern in FIGURES.items()}
    return found | {
        name: float(match[1].replace(",", "")) for name, match in matches.items() if match
    }


def launch(argv: list[str], cases: list[dict[str, Any]]) -> list[dict[str, Any]] | str:
    """The outcome of each case on one command line, or what went wrong."""
    size, found = EngineCore._initialize_kv_caches, []

    def every_case(core: Any, config: Any) -> None:
        executor, block_size = core.model_executor, config.cache_config.block_size
        executor.initialize_from_config = stop
        getter = next(
            n for n in ("get_kv_cache_layer_configs", "get_kv_cache_specs") if hasattr(executor, n)
        )
        (caches,) = getattr(executor, getter)()
        for case in cases:  # a case may make a shallower model, by leaving layers out
            gone = [f"layers.{layer}." for layer in case.get("without", ())]
            kept = {k: v for k, v in caches.items() if not any(name in k for name in gone)}
            setattr(executor, getter, lambda kept=kept: [dict(kept)])
            config.cache_config.block_size = block_size
            found.append(outcome(core, config, size, case))
        raise Enough

    EngineCore._initialize_kv_caches = every_case
    os.environ.pop("VLLM_USE_V2_MODEL_RUNNER", None)  # nothing is computed, so vLLM may choose
    if "dspark" in str(argv):
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    try:
        arguments = PARSER.parse_args(["serve", *argv])
        arguments.model = arguments.model_tag
        config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(
            UsageContext.OPENAI_API_SERVER
        )
        EngineCore(config, Executor.get_class(config), False)
    except Enough:
        return found
    except (Exception, SystemExit):
        return traceback.format_exc()
    return "vLLM never sized its cache."


def main() -> None:
    launches = json.loads(Path(sys.argv[1]).read_text())
    # A forked process for each launch, since vLLM keeps state and takes long to import.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        outcomes = pool.starmap(launch, launches, chunksize=1)
    flags = list(SERVE._option_string_actions)
    Path(sys.argv[2]).write_text(json.dumps({"flags": flags, "launches": outcomes}))


if __name__ == "__main__":
    main()
