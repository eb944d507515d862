"""One module a patch, each with a PATCH. A module whose name starts with _ is shared code."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterable

from dsv4lab.errors import BadInput, suggest
from dsv4lab.patches.patch import Patch


@functools.cache
def patches() -> dict[str, Patch]:
    modules = sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))
    found = [importlib.import_module(f"{__name__}.{module}").PATCH for module in modules]
    return {patch.id: patch for patch in found}


def require(ids: Iterable[str]) -> None:
    for id in ids:
        if id not in patches():
            raise BadInput(
                f"No patch '{id}'.{suggest(id, patches())} Patches: {', '.join(patches())}."
            )
