"""Lets the canary choose where in the KV pool a request lies, and see that it did."""

from dsv4lab.patches import PATCHED, About, Context, Finding, Source
from dsv4lab.patches.catalogue import RUNTIME, names

FILE = "vllm/v1/core/kv_cache_manager.py"
HOOK = f"""

from {RUNTIME} import placement as _dsv4lab_placement

KVCacheManager.allocate_slots = _dsv4lab_placement.placing(KVCacheManager.allocate_slots)
"""


def check(source: Source, context: Context) -> Finding:
    if not source.exists(FILE):
        return Finding("not_applicable", "The source of vLLM's allocator was not found.")
    if "_dsv4lab_placement" in names(source.tree(FILE)):
        return PATCHED
    source.find(FILE, "KVCacheManager.allocate_slots")
    source.find(FILE, "KVCacheManager.get_block_ids")
    return Finding("optional", "The canary builds it for its own servers. It changes no result.")


def edit(source: Source) -> None:
    source.add_runtime("placement")
    source.write(FILE, source.text(FILE).rstrip("\n") + HOOK)


ABOUT = About(
    symptom="Nothing shows whether a request's blocks lay beyond 2 GiB of the KV pool.",
    applies="Any version, on any hardware.",
    risk="A client that knows the form of the cache salt can choose its request's blocks.",
    evidence="Behaviour tested, with vLLM's own allocator.",
    files=(FILE,),
    rocm_only=False,
    affects_answers=False,
)
