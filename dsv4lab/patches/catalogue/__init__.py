"""One module a patch, named by its id. It has ABOUT, `check` and usually `edit`."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable

from dsv4lab.errors import BadInput, suggest
from dsv4lab.patches.patch import Patch


@functools.cache
def patches() -> dict[str, Patch]:
    """Every patch by its id, in the alphabetical order in which they are applied."""
    found = {}
    for id in sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_")):
        module = importlib.import_module(f"{__name__}.{id}")
        found[id] = Patch(id, module.check, getattr(module, "edit", None), **vars(module.ABOUT))
    return found


def require(ids: Iterable[str]) -> None:
    for id in ids:
        if id not in patches():
            known = ", ".join(patches())
            raise BadInput(f"No patch '{id}'.{suggest(id, patches())} Patches: {known}.")
