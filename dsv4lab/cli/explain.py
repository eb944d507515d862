"""Commands that predict a failure, or explain one."""

from __future__ import annotations

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from dsv4lab.cli.common import AsJson, Set, answering, tell
from dsv4lab.errors import BadInput
from dsv4lab.files import Json, expand

app = typer.Typer()
Text = Annotated[str | None, typer.Option()]


@app.command()
def diagnose(
    log: Annotated[
        str, typer.Argument(help="A file, plain or gzip, or - for standard input.")
    ] = "-",
    as_json: AsJson = False,
) -> None:
    """Give the root cause in a vLLM log, its figures and the fix. Exits 0 if it read the log."""
    from dsv4lab.serving import diagnosis

    with answering(as_json) as answer:
        if log != "-":
            found = diagnosis.diagnose_file(expand(log))
        elif sys.stdin.isatty():
            raise BadInput("Name a log, or pipe one in.")
        else:
            found = diagnosis.diagnose_stream(sys.stdin.buffer)
        answer |= asdict(found)
        tell(as_json, [str(found)])


@app.command()
def plan(
    config_json: Annotated[str, typer.Argument(help="config.json, its folder, or a profile.")],
    vllm_version: Annotated[
        str | None, typer.Option(help="End it in +cpu for a CPU build.")
    ] = None,
    max_model_len: Text = None,
    max_num_batched_tokens: Text = None,
    kv_bytes: Annotated[
        str | None, typer.Option(help="The memory for the cache, such as 20GB.")
    ] = None,
    log: Annotated[
        Path | None, typer.Option(help="Take that memory from an earlier launch's log.")
    ] = None,
    speculative_tokens: Annotated[int, typer.Option(min=0)] = 0,
    async_scheduling: Annotated[
        bool | None, typer.Option(help="On by default, as in vLLM.")
    ] = None,
    dtype: Text = None,
    kv_cache_dtype: Text = None,
    block_size: Text = None,
    tensor_parallel_size: Text = None,
    settings: Set = None,
    as_json: AsJson = False,
) -> None:
    """Work out the KV cache that a launch needs. Exits 1 if it does not fit."""
    from dsv4lab import files, profile
    from dsv4lab.patches.install import parse_version
    from dsv4lab.serving.kv import plan as planner

    given = {
        "max-model-len": max_model_len,
        "max-num-batched-tokens": max_num_batched_tokens,
        "kv-cache-memory-bytes": kv_bytes or (_logged_bytes(log) if log else None),
        "speculative-config": {"num_speculative_tokens": speculative_tokens}
        if speculative_tokens
        else None,
        "async-scheduling": async_scheduling,
        "dtype": dtype,
        "kv-cache-dtype": kv_cache_dtype,
        "block-size": block_size,
        "tensor-parallel-size": tensor_parallel_size,
    }
    flags: Json = {name: value for name, value in given.items() if value is not None}
    path = expand(config_json)
    with answering(as_json) as answer:
        version = parse_version(vllm_version) if vllm_version else None
        if (
            path.is_dir()
            or path.suffix == ".json"
            or (path.is_file() and path.suffix not in (".yaml", ".yml"))
        ):
            config = files.read_json(path / "config.json" if path.is_dir() else path)
            if version is None:
                raise BadInput(
                    "The rules differ between versions: pass --vllm-version, such as 0.26.0."
                )
            engine = {"kind": "external", "flags": flags}
            checked = profile.from_json({"name": "plan", "engine": engine}, "dsv4lab plan")
            checked = profile.change(checked, settings)
            made = planner.make(config | checked.model.overrides, version, checked.engine.flags)
        else:
            from dsv4lab.serving import fitting
            from dsv4lab.serving.kv import budget

            loaded = fitting.load(config_json, settings, version)
            loaded = profile.change(loaded, {"engine.flags": flags} if flags else None)
            made = budget.of(loaded, version).plan
        answer |= made.to_json() | {"ok": made.fits is not False}
        rows = ["  {gib:8.3f} GiB {share:4.0%}  {cache}".format(**row) for row in made.caches()]
        first, *rest = made.sentences()
        tell(as_json, [first, *rows, *rest])


def _logged_bytes(log: Path) -> int:
    from dsv4lab.serving.diagnosis import diagnose_file

    gib = diagnose_file(expand(log)).figures.get("available_gib")
    if gib is None:
        raise BadInput(f"{log} does not say how much memory was available for the KV cache.")
    return max(int(gib * (1 << 30)), 1)
