"""A profile's settings as the words of vLLM's command line."""

from __future__ import annotations

import json
from typing import Any

from dsv4lab.prepare import download, tree
from dsv4lab.profile import Profile


def flag_words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            items = value if isinstance(value, list) else [value]
            words += [f"--{name}", *(i if isinstance(i, str) else json.dumps(i) for i in items)]
    return words


def served_name(profile: Profile) -> str:
    if profile.engine.kind == "transformers":  # it knows a model only by its folder
        return str(tree.location(profile.model))
    return profile.model.served_name or download.title(profile.model)
