"""Makes each of a server's processes say that it loaded the overlay."""

from __future__ import annotations

from dsv4lab.patches.patch import PATCHED, Context, Finding, Patch
from dsv4lab.patches.source import names

FILE = "vllm/__init__.py"
LINE = "dsv4lab overlay loaded in process"
ANNOUNCE = f"""

import os as _dsv4lab_os

if "DSV4LAB_SERVER" in _dsv4lab_os.environ:
    _dsv4lab_os.write(2, b"{LINE} %d\\n" % _dsv4lab_os.getpid())
"""


def check(context: Context) -> Finding:
    if "_dsv4lab_os" in names(context.source.tree(FILE)):
        return PATCHED
    return Finding("optional", "It changes no result, and shows that the overlay is in use.")


def edit(context: Context) -> None:
    context.source.write(FILE, context.source.text(FILE).rstrip("\n") + ANNOUNCE)


PATCH = Patch(
    id="load_marker",
    symptom="Nothing in the log shows whether the engine and its workers run the overlay.",
    applies="Any version, on any hardware.",
    risk="One line of log for each process.",
    evidence="Behaviour tested, with real vLLM 0.32.0 on a CPU.",
    files=(FILE,),
    check=check,
    edit=edit,
    rocm_only=False,
)
