"""Checks against the installed vLLM. Its source is read, and never imported."""

import ast
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from dsv4lab.errors import BadInput, suggest
from dsv4lab.model import is_v4
from dsv4lab.patches import Install, Source, Unrecognised, catalogue, pack, parse_version, status
from dsv4lab.profile import Profile, change, placed_arms
from dsv4lab.profile.flags import speculation
from dsv4lab.server import engines, patching, weights
from dsv4lab.server.preflight.problems import Problems, config_of, error, error_if, warning
from dsv4lab.tools import deploy

FRONT_END = [f"vllm/entrypoints/{place}/cli_args.py" for place in ("common", "launchers", "openai")]
PARSER = "vllm/utils/argparse_utils.py"
FAST_TOPKS = (512, 1024, 2048)
LARGEST_GENERIC_TOPK = 8192  # the generic kernel takes 8 bytes of 64 KiB on-chip memory for each
KNOWN_DEFECT, FIX_LEFT_OUT = "known_defect", "fix_left_out"  # the second is the user's own doing


def _interpreter(profile: Profile) -> Problems:
    engine = profile.engine
    if engines.in_container(engine):
        if not shutil.which(deploy.compose_command(Path())[0]):
            yield error("no_engine", "engine.launcher is compose, and Docker is not installed.")
        yield from (warning("patch", str(said)) for said in deploy.make(profile).warnings)
    elif not (python := engines.find(engine)):
        yield error_if(engine.python, "no_engine", engines.missing(engine))
    elif not engines.describe(python).get(engine.kind):
        cause = engines.describe(python).get("problem", f"it has no {engine.kind}")
        yield error("no_engine", f"{python} cannot be the engine: {cause}.")


def _version(profile: Profile) -> Problems:
    installed, pinned = patching.installed(profile), pack.image_version(profile.stack.image or "")
    if installed and pinned and installed.version.public != parse_version(pinned).public:
        message = f"The profile was made for vLLM {pinned}, and this is {installed.version}."
        yield warning("version", message)


def known_flags(installed: Install) -> set[str]:
    """The flags of `vllm serve`, read from its source. Empty where its parser cannot be read."""
    source = Source(installed.roots)
    try:
        front = source.tree(source.first(*FRONT_END))
        trees = front, source.tree("vllm/engine/arg_utils.py")
    except Unrecognised:  # it is in an image, or is not where it is expected
        return set()
    # Each field of the front end's classes is a flag. The engine's are added one by one.
    bodies = [node for kind in catalogue.nodes(front, ast.ClassDef) for node in kind.body]
    names = [ast.unparse(node.target) for node in bodies if isinstance(node, ast.AnnAssign)]
    for call in (call for tree in trees for call in catalogue.calls(tree, "add_argument")):
        words = [word.value for word in call.args if isinstance(word, ast.Constant)]
        names += [word[2:] for word in map(str, words) if word.startswith("--")]
    known = {name.replace("_", "-").removeprefix("no-") for name in names}
    if source.exists(PARSER) and "--disable-" in catalogue.constants(source.tree(PARSER)):
        for old, new in (("enable-", "disable-"), ("disable-", "enable-")):  # each has its opposite
            known |= {new + name.removeprefix(old) for name in known if name.startswith(old)}
    return known


def _flags(profile: Profile) -> Problems:
    if not (installed := patching.installed(profile)) or not (known := known_flags(installed)):
        return
    for name in (flag.partition(".")[0] for flag in profile.engine.flags):
        if name not in known:
            abbreviated = sum(other.startswith(name) for other in known) == 1  # argparse allows it
            message = f"vLLM {installed.version} has no flag --{name}.{suggest(name, known)}"
            yield error_if(not abbreviated, "bad_argument", message)
    module = engines.ENGINES["vllm"].entries[profile.engine.entry][0]
    if not Source(installed.roots).exists(f"{module.replace('.', '/')}.py"):
        message = f"vLLM {installed.version} has no {module}. Set engine.entry=serve."
        yield error("bad_argument", message)


def _variables(profile: Profile) -> Problems:
    installed = patching.installed(profile)
    if not installed or not (listing := Source(installed.roots).installed("vllm/envs.py")):
        return
    known = set(re.findall(r'"(VLLM_\w+)"', listing.read_text(encoding="utf-8")))
    strict = profile.engine.flags.get("fail-on-environ-validation")
    for name in sorted({*os.environ, *profile.engine.env} - known):
        if name.startswith("VLLM_"):
            message = f"vLLM {installed.version} does not know the variable {name}."
            yield error_if(strict, "bad_argument", message + suggest(name, known))


def _patches(profile: Profile) -> Problems:
    if not (planned := patching.plan(profile)):
        return
    if not engines.in_container(profile.engine) and patching.awaits_build(planned):
        message = f"These patches are not built, or did not import: {', '.join(planned.built)}."
        cure = "Run notebooks/04_patches.ipynb first, or `dsv4lab patch build PROFILE`."
        yield error("patches_not_built", f"{message} {cure}")
    for said in [*status.in_doubt(planned), *status.lesser_warnings(planned)]:
        yield warning("patch", str(said))


def _experts(profile: Profile) -> Problems:
    if not (planned := patching.plan(profile)):
        return
    experts = planned.findings["mxfp4_unfused"]
    fused = profile.engine.flags.get("moe-backend") == "triton"
    if fused and experts.status == "use_flag" and "mxfp4_unfused" not in planned.built:
        yield error("moe_backend", experts.reason)


def defects(profile: Profile) -> Problems:
    """A known wrong answer stops a launch. The canary is let through, to show that answer."""
    for defect in patching.known_defects(profile):
        kind = FIX_LEFT_OUT if defect.chosen else KNOWN_DEFECT
        yield error_if(profile.model.source != "canary", kind, str(defect.sentence))


def _arms(profile: Profile) -> Problems:
    """Try each arm's own patches now, and not when the sweep reaches it."""
    own = profile.patches
    for key, name, changes in placed_arms(profile):
        try:
            arm = change(profile, changes)
            found = patching.known_defects(arm)
        except BadInput as mistake:
            yield error("settings", f"{key}.{name}: {mistake}")
            continue
        compared = (arm.patches.skip, arm.patches.files) != (own.skip, own.files)
        exempt = arm.model.source == "canary" or arm.engine.ignore_preflight
        for defect in found:
            if defect not in patching.known_defects(profile):
                allowed = exempt or (compared and defect.chosen)
                message = f"{key}.{name}: {defect.sentence}"
                yield error_if(not allowed, KNOWN_DEFECT, message)


def _rocm_switches(profile: Profile) -> Problems:
    """What a release needs, without which DeepSeek-V4 does not start on ROCm."""
    planned, config = patching.plan(profile), config_of(profile)
    named = "v4" in weights.title(profile.model).lower()  # before its download, by its name
    if not (planned and planned.gpu and (is_v4(config) or (named and "model_type" not in config))):
        return
    env, roots = engines.variables(profile.engine), planned.install.roots
    release, cure = planned.install.version.release[:2], "Set engine.env.VLLM_ROCM_USE_AITER=1."
    if env.get("VLLM_ROCM_USE_AITER", "").lower() not in ("1", "true"):
        why = "AITER is off. Most releases then refuse this model's indexer, or run it in torch."
        if release == (0, 20):
            why = "vLLM 0.20 needs AITER on ROCm: its build lacks the expert router's operator."
        yield error_if(release == (0, 20), "kernel_import", f"{why} {cure}")
    dspark = speculation(profile.engine.flags).get("method") == "dspark"
    if dspark and not planned.install.unseen and not catalogue.has_dspark(Source(roots)):
        yield error("speculative_config", "vLLM has DSpark on ROCm from 0.26. Upgrade it.")
    if dspark and release in ((0, 29), (0, 30)) and env.get("VLLM_USE_V2_MODEL_RUNNER") != "1":
        why = "On ROCm, vLLM 0.29 and 0.30 choose a model runner that has no DSpark."
        yield error("speculative_config", f"{why} Set engine.env.VLLM_USE_V2_MODEL_RUNNER=1.")


def index_topk(profile: Profile, swept: Sequence[int] = ()) -> Problems:
    """Whether the engine takes the model's index_topk, and the values that a sweep would try."""
    planned, own = patching.plan(profile), config_of(profile).get("index_topk")
    if not planned or not isinstance(own, int):
        return
    given = profile.engine.flags
    first_release = planned.install.version.release[:2] == (0, 20)
    asserted = first_release and planned.findings["topk_fallback"].status == "needed"
    in_torch = "topk_fallback" in planned.built
    for value in dict.fromkeys([own, *swept]):
        said = f"index_topk {value}" + ("" if value == own else " of the sweep")
        why = None
        if asserted and not in_torch and value != 2048:
            why = "this vLLM accepts only 2048 on ROCm without the patch topk_fallback"
        elif given.get("decode-context-parallel-size", 1) != 1 and value not in FAST_TOPKS:
            why = "decode context parallelism takes only 512, 1024 or 2048"
        elif value > LARGEST_GENERIC_TOPK and not in_torch:
            yield warning("index_topk", f"{said} may not fit the top-k kernel's on-chip memory.")
        if why:
            yield error_if(value == own, "index_topk", f"{said} will be refused: {why}.")


OF_THE_FLAGS = (_flags, _experts, index_topk, _rocm_switches)  # the same on any machine
CHECKS = (defects, _interpreter, _version, *OF_THE_FLAGS, _variables, _patches, _arms)
