"""Settings in: one YAML file is the whole experiment."""

from dsv4lab.profile.loading import (
    Settings,
    change,
    differences,
    from_json,
    load,
    names,
    shipped,
    written,
)
from dsv4lab.profile.schema import Profile

__all__ = [
    "Profile",
    "Settings",
    "change",
    "differences",
    "from_json",
    "load",
    "names",
    "shipped",
    "written",
]
