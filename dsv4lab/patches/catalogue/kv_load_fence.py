"""Makes a load of offloaded KV wait for the computation that may still use its blocks."""

import ast

from dsv4lab.base.files import Json
from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches.catalogue import calls, only

FILES = tuple(
    f"vllm/v1/kv_offload/{name}.py" for name in ("cpu/gpu_worker", "worker/cpu_gpu", "cpu/worker")
)
REMARK = "# A load waits too: queued work may still use the blocks that it overwrites."


def _offloads_kv(flags: Json) -> bool:
    connectors = [value for name, value in flags.items() if name.startswith("kv-transfer-config")]
    return bool(flags.get("kv-offloading-size")) or "OffloadingConnector" in str(connectors)


def _fence(source: Source) -> tuple[str, ast.stmt]:
    """The file, and the statement of transfer_async that holds its wait for the compute stream."""
    path = source.first(*FILES)
    transfer = source.find(path, "SingleDirectionOffloadingHandler.transfer_async")
    waits = [wait for wait in calls(transfer, "wait_stream") if calls(wait, "current_stream")]
    wait = only(waits or calls(transfer, "wait_for_compute"), "wait for the computation")
    return path, next(node for node in transfer.body if wait in ast.walk(node))


def _store_only_wait(fence: ast.stmt) -> ast.Expr:
    match fence:
        case ast.If(test=test, body=[ast.Expr() as wait], orelse=[]):
            if ast.unparse(test) == "self.gpu_to_cpu":
                return wait
    raise Unrecognised("the transfer waits under a condition that is not known")


def check(source: Source, context: Context) -> Finding:
    if not context.launched_with(_offloads_kv):
        return Finding("not_applicable", "The profile does not offload KV to the CPU.")
    path, fence = _fence(source)
    if isinstance(fence, ast.Expr):
        if REMARK in source.text(path):  # the code itself is the same as upstream's
            return PATCHED
        return Finding("fixed_upstream", "Transfers wait for computation in both directions.")
    _store_only_wait(fence)
    return Finding("needed", "Only transfers to the CPU wait for computation.")


def edit(source: Source) -> None:
    path, fence = _fence(source)
    source.replace(path, fence, f"{REMARK}\n{ast.unparse(_store_only_wait(fence))}")


ABOUT = About(
    symptom="Answers are corrupt, now and then, after a prefix is loaded back from the CPU.",
    applies="vLLM up to 0.27, with KV offloading.",
    risk="A load starts later, once the work already queued has finished.",
    evidence="Behaviour tested, with simulated streams on a CPU and real ones on an H200.",
    files=FILES,
    known_in=">=0.20,<0.28",
)
