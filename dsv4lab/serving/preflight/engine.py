"""Checks against the installed vLLM, whose source is read and never imported."""

from __future__ import annotations

import ast
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from dsv4lab.errors import suggest
from dsv4lab.patches import pack, status
from dsv4lab.patches.install import parse_version
from dsv4lab.patches.source import Source, Unrecognised, nodes
from dsv4lab.profile import Profile, values
from dsv4lab.serving import engines, patching, stack
from dsv4lab.serving.preflight.model import config_of
from dsv4lab.serving.preflight.problem import Problem, error_if

FRONT_END = [f"vllm/entrypoints/{place}/cli_args.py" for place in ("common", "launchers", "openai")]
FAST_TOPKS = (512, 1024, 2048)
LARGEST_GENERIC_TOPK = 8192  # the generic kernel takes 8 bytes of 64 KiB on-chip memory for each


def interpreter(profile: Profile) -> Iterator[Problem]:
    engine = profile.engine
    if engine.launcher == "compose":
        if not shutil.which(stack.compose_command(Path())[0]):
            yield Problem(
                "error", "no_engine", "engine.launcher is compose, and Docker is not installed."
            )
        yield from (Problem("warning", "patch", str(said)) for said in stack.make(profile).warnings)
    elif not (python := engines.find(engine)):
        yield error_if(engine.python, "no_engine", engines.missing(engine))
    elif not engines.describe(python).get(engine.kind):
        cause = engines.describe(python).get("problem", f"it has no {engine.kind}")
        yield Problem("error", "no_engine", f"{python} cannot be the engine: {cause}.")


def version(profile: Profile) -> Iterator[Problem]:
    installed, pinned = patching.installed(profile), pack.image_version(profile.stack.image or "")
    if installed and pinned and installed.version.public != parse_version(pinned).public:
        message = f"The profile was made for vLLM {pinned}, and this is {installed.version}."
        yield Problem("warning", "version", message)


def known_flags(root: Path) -> set[str] | None:
    """None when the parser is not where it is expected."""
    source = Source({"vllm": root})
    try:
        front = source.tree(source.first(*FRONT_END) or FRONT_END[0])
        texts = [
            source.text(path)
            for path in ("vllm/engine/arg_utils.py", source.first(*FRONT_END) or "")
        ]
    except Unrecognised:
        return None
    fields = [ast.unparse(field.target) for field in nodes(front, ast.AnnAssign)]
    quoted = re.findall(r'"--([a-z][\w-]*)"', "".join(texts))
    return {name.replace("_", "-") for name in (*fields, *quoted)}


def flags(profile: Profile) -> Iterator[Problem]:
    installed = patching.installed(profile)
    if not installed or installed.unseen or not (known := known_flags(installed.roots["vllm"])):
        return
    for flag in profile.engine.flags:
        name = flag.partition(".")[0]
        if name not in known:
            abbreviated = sum(other.startswith(name) for other in known) == 1  # argparse allows it
            message = f"vLLM {installed.version} has no flag --{name}.{suggest(name, known)}"
            yield error_if(not abbreviated, "bad_argument", message)


def variables(profile: Profile) -> Iterator[Problem]:
    installed = patching.installed(profile)
    if not installed or installed.unseen:
        return
    if not (listing := installed.roots["vllm"] / "envs.py").is_file():
        return
    known = set(re.findall(r'"(VLLM_\w+)"', listing.read_text(encoding="utf-8")))
    for name in sorted({*os.environ, *profile.engine.env} - known):
        if name.startswith("VLLM_"):
            message = (
                f"vLLM {installed.version} does not know the variable {name}.{suggest(name, known)}"
            )
            yield error_if(
                profile.engine.flags.get("fail-on-environ-validation"), "bad_argument", message
            )


def patches(profile: Profile) -> Iterator[Problem]:
    if not (planned := patching.plan(profile)):
        return
    if profile.engine.launcher == "native" and patching.awaits_build(planned):
        yield Problem(
            "error",
            "patches_not_built",
            f"These patches are not built, or did not import: {', '.join(planned.built)}. Run "
            "notebooks/04_patches.ipynb first, or `dsv4lab patch build PROFILE`.",
        )
    experts = planned.findings["mxfp4_unfused"]
    fused = profile.engine.flags.get("moe-backend") == "triton"
    if fused and experts.status == "use_flag" and "mxfp4_unfused" not in planned.built:
        yield Problem("error", "moe_backend", experts.reason)
    for warning in status.warnings(planned):
        yield Problem("warning", "patch", str(warning))


def index_topk(profile: Profile) -> Iterator[Problem]:
    planned, own = patching.plan(profile), config_of(profile).get("index_topk")
    if not planned or not isinstance(own, int):
        return
    sweep, given = profile.topk_sweep, profile.engine.flags
    swept = [values.count(value) for value in sweep.values] if sweep.key == "index_topk" else []
    asserted = planned.findings["topk_fallback"].status == "needed"
    in_torch = "topk_fallback" in planned.built
    for value in dict.fromkeys([own, *swept]):
        said = f"index_topk {value}" + " of the sweep" * (value != own)
        if asserted and not in_torch and value != 2048:
            why = "this vLLM accepts only 2048 on ROCm without the patch topk_fallback"
        elif given.get("decode-context-parallel-size", 1) != 1 and value not in FAST_TOPKS:
            why = "decode context parallelism takes only 512, 1024 or 2048"
        elif value > LARGEST_GENERIC_TOPK and not in_torch:
            yield Problem(
                "warning", "index_topk", f"{said} may not fit the top-k kernel's on-chip memory."
            )
            continue
        else:
            continue
        yield error_if(value == own, "index_topk", f"{said} will be refused: {why}.")
