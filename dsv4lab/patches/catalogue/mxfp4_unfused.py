"""Sends the MXFP4 experts to the only Triton backend that has SiLU."""

import ast

from dsv4lab.patches import PATCHED, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import MXFP4_ORACLE, Backport, assignments, nodes, only

CONFIG = "vllm/config/kernel.py"
SELECT = "select_mxfp4_moe_backend"
CHOICE = "triton_unfused"
CHOOSES = "runner_backend = config.moe_backend\nmap_mxfp4_backend(runner_backend)"
ADVICE = f"No patch is needed: --moe-backend {CHOICE} selects the unfused experts."
ADVICE_FOR_TRITON = (
    f"Pass --moe-backend {CHOICE}: plain triton rejects this model's SiLU, "
    "unless an overlay pack supplies fused SiLU. "
    f"In a profile, that is engine.flags.moe-backend={CHOICE}."
)
ROUTE = f"""
# The fused Triton experts have only gpt-oss's activation, and auto lists nothing for ROCm.
if runner_backend in ("auto", "triton") and config.activation.name == "SILU":
    runner_backend = "{CHOICE}"
"""


def _choices(source: Source) -> list[ast.Constant]:
    tree = source.tree(CONFIG)
    literals = assignments(tree, "InTreeMoEBackend") or assignments(tree, "MoEBackend")
    return nodes(only(literals, "definition of MoEBackend"), ast.Constant)


def check(source: Source, context: Context) -> Finding:
    backend = (context.flags or {}).get("moe-backend") or "auto"
    if not source.roots and backend == "triton" and context.version.release >= (0, 21):
        return Finding("use_flag", ADVICE_FOR_TRITON)  # an image, of which this much is known
    select = source.lookup(MXFP4_ORACLE, SELECT)
    if select and shared.statements(select, ROUTE):
        return PATCHED
    if CHOICE not in shared.constants(source.find(MXFP4_ORACLE, "map_mxfp4_backend")):
        raise Unrecognised(f"map_mxfp4_backend does not know {CHOICE}")
    choices = {choice.value for choice in _choices(source)}
    if CHOICE in choices and backend == CHOICE:
        return Finding("not_applicable", f"The profile already passes --moe-backend {CHOICE}.")
    if backend not in ("auto", "triton", CHOICE):
        return Finding("not_applicable", f"The profile asks for the {backend} experts.")
    if CHOICE in choices:
        return Finding("use_flag", ADVICE_FOR_TRITON if backend == "triton" else ADVICE)
    if "triton" not in choices:
        raise Unrecognised("MoEBackend does not list triton")
    shared.recognise(source, shared.Known(MXFP4_ORACLE, SELECT, CHOOSES))
    return Finding("needed", f"triton rejects SiLU, and the command line cannot ask for {CHOICE}.")


def edit(source: Source) -> None:
    triton = only([c for c in _choices(source) if c.value == "triton"], "choice of triton")
    source.replace(CONFIG, triton, f'"triton",\n"{CHOICE}"')
    requested = shared.assignment(source.find(MXFP4_ORACLE, SELECT), "runner_backend")
    source.insert(MXFP4_ORACLE, requested, ROUTE, after=True)


ABOUT = Backport(
    symptom="No MXFP4 MoE backend supports the model: the Triton one rejects SiLU.",
    applies=f"vLLM 0.20 with moe-backend auto, triton or {CHOICE}. Later versions have a flag.",
    risk="Slower than fused experts. vLLM 0.20.1 notes a bug in this backend with MTP drafting.",
    evidence="Behaviour tested, on a CPU: the choice of backend. Passed the canary in emulation, "
    "on vLLM 0.20.1.",
    files=(CONFIG, MXFP4_ORACLE),
    affects_answers=False,
)
