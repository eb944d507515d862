"""The command `plan`, which works out a launch's KV cache."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dsv4lab.base import files
from dsv4lab.base.files import Json, expand
from dsv4lab.cli.common import AsJson, Set, answering, judged, tell
from dsv4lab.conclusion import Conclusion
from dsv4lab.errors import BadInput
from dsv4lab.verdicts import Check

if TYPE_CHECKING:
    from packaging.version import Version

    from dsv4lab.tools.kv_plan import Plan

app = typer.Typer()
Text = Annotated[str | None, Option()]


@app.command()
def plan(
    config_json: Annotated[str, Argument(help="config.json, its folder, or a profile.")],
    vllm_version: Annotated[str | None, Option(help="End it in +cpu for a CPU build.")] = None,
    max_model_len: Annotated[str | None, Option(help="A length, or auto.")] = None,
    max_num_batched_tokens: Text = None,
    kv_bytes: Annotated[str | None, Option(help="The memory for the cache, such as 20GB.")] = None,
    log: Annotated[Path | None, Option(help="Take that memory from a launch's log.")] = None,
    speculative_tokens: Annotated[int, Option(min=0)] = 0,
    async_scheduling: Annotated[bool | None, Option(help="On by default, as in vLLM.")] = None,
    dtype: Text = None,
    kv_cache_dtype: Text = None,
    block_size: Text = None,
    tensor_parallel_size: Text = None,
    settings: Set = None,
    as_json: AsJson = False,
) -> None:
    """Work out the KV cache that a launch needs. Exits 1 if it does not fit, and 3 if unsure."""
    from dsv4lab.server import patching

    drafts = {"num_speculative_tokens": speculative_tokens} if speculative_tokens else None
    given = {
        "max-model-len": max_model_len,
        "max-num-batched-tokens": max_num_batched_tokens,
        "kv-cache-memory-bytes": kv_bytes,
        "speculative-config": drafts,
        "async-scheduling": async_scheduling,
        "dtype": dtype,
        "kv-cache-dtype": kv_cache_dtype,
        "block-size": block_size,
        "tensor-parallel-size": tensor_parallel_size,
    }
    flags: Json = {name: value for name, value in given.items() if value is not None}
    path = expand(config_json)
    with answering(as_json) as answer:
        version = patching.parse_version(vllm_version) if vllm_version else None
        is_config = path.is_file() and path.suffix not in (".yaml", ".yml")
        is_profile = not (is_config or path.is_dir() or path.suffix == ".json")
        if is_profile:
            made = _of_a_profile(config_json, version, flags, settings)
        else:
            made = _of_a_config(path, version, flags, settings)
        if log and not kv_bytes:
            made = _as_logged(made, log)
        checks = _checks_of(made, must_fit=is_profile)
        answer |= made.to_json() | judged(checks)
        rows = ["  {gib:8.3f} GiB {share:4.0%}  {cache}".format(**row) for row in made.caches()]
        first, *rest = made.sentences()
        tell(as_json, first, *rows, *rest, *Conclusion([], checks=checks).gaps())


def _of_a_profile(name: str, version: Version | None, flags: Json, settings: Set) -> Plan:
    from dsv4lab import profile
    from dsv4lab.server import fitting, kv_budget

    loaded = fitting.load(name, settings, version)
    if flags:
        loaded = profile.change(loaded, {"engine.flags": flags})
    return kv_budget.budget_of(loaded, version).plan


def _of_a_config(path: Path, version: Version | None, flags: Json, settings: Set) -> Plan:
    from dsv4lab import profile
    from dsv4lab.tools import kv_plan

    config = files.read_json(path / "config.json" if path.is_dir() else path)
    if version is None:
        raise BadInput("The rules differ by version: pass --vllm-version, such as 0.26.0.")
    engine = {"kind": "external", "flags": flags}
    checked = profile.from_json({"name": "plan", "engine": engine}, "dsv4lab plan")
    checked = profile.change(checked, settings)
    made = kv_plan.make(config | checked.model.overrides, version, checked.engine.flags)
    return made.under({**os.environ, **checked.engine.env})


def _checks_of(made: Plan, must_fit: bool) -> list[Check]:
    """A config.json with no memory asks only how much is needed. A profile asks whether it fits."""
    checks = [Check.fact("the model's limit", not made.too_long)]
    name = "whether it fits"
    if made.too_long:
        return checks
    if made.doubts:
        return [*checks, Check.not_made(name, "Only a launch can settle the plan's doubts.")]
    if made.kv_bytes is not None:
        return [*checks, Check.fact(name, made.has_room)]
    why = "The memory for the cache is not known. Give it with --kv-bytes or --log."
    return [*checks, Check.not_made(name, why) if must_fit else Check.not_offered(name, why)]


def _as_logged(made: Plan, log: Path) -> Plan:
    from dsv4lab.tools.diagnosis import diagnose_file

    figures = diagnose_file(expand(log)).figures
    if "available_gib" not in figures:
        raise BadInput(f"{log} does not say how much memory was available for the KV cache.")
    made = made.within(max(int(figures["available_gib"] * (1 << 30)), 1), rounded=True)
    # A larger token budget leaves less memory for the cache, and a smaller one more.
    logged = figures.get("max_num_batched_tokens", made.batched_tokens)
    if logged != made.batched_tokens and (logged < made.batched_tokens) == made.has_room:
        return made.doubting(f"the memory was logged with a token budget of {logged:,}")
    return made
