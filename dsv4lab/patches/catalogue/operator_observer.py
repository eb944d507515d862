"""Lets `dsv4lab locate` compare each operator with a reference, inside the engine."""

from dsv4lab.patches import (
    PATCHED,
    RUNTIME,
    RUNTIME_IN_OVERLAY,
    About,
    Context,
    Finding,
    Source,
    read_source,
)
from dsv4lab.patches import catalogue as shared

FILE = "vllm/v1/worker/gpu_worker.py"
OBSERVER = RUNTIME.with_name("observer")
# The references get their own copy of these fallbacks, which no other patch or diff changes.
FALLBACKS = ("chunks", "indexer_logits", "mhc", "mla_cache", "qnorm_rope", "sparse_attention")
HOOK = f"""

from {shared.RUNTIME}.locate import observer as _dsv4lab_observer

Worker.execute_model = _dsv4lab_observer.observing(Worker.execute_model)
"""


def check(source: Source, context: Context) -> Finding:
    if not source.exists(FILE):
        return Finding("not_applicable", "The source of vLLM's GPU worker was not found.")
    if "_dsv4lab_observer" in shared.names(source.tree(FILE)):
        return PATCHED
    source.find(FILE, "Worker.execute_model")
    source.find(FILE, "Worker.get_model")
    return Finding("optional", "`dsv4lab locate` builds it for its own servers.")


def edit(source: Source) -> None:
    source.add_runtime()
    folder = f"{RUNTIME_IN_OVERLAY}locate"
    source.write(f"{folder}/__init__.py", '"""The observer of `dsv4lab locate`."""\n')
    fallbacks = [RUNTIME / f"{name}.py" for name in ("__init__", *FALLBACKS)]
    for file in (*fallbacks, *sorted(OBSERVER.glob("*.py"))):
        source.write(f"{folder}/{file.parent.name}/{file.name}", read_source(file))
    source.write(FILE, source.text(FILE).rstrip("\n") + HOOK)


ABOUT = About(
    symptom="Nothing shows which operator makes a wrong answer.",
    applies="Any version, on any AMD GPU.",
    risk="A client that knows the form of the request's id can make the server very slow.",
    evidence="In emulation it named each planted fault, on vLLM 0.20.1, 0.28.0 and 0.36.0.",
    files=(FILE,),
    affects_answers=False,
)
