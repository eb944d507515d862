"""The report's words in English and in Chinese. zh.yaml is keyed by the English template."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import yaml

LANGUAGES = {"en": "index.html", "zh": "index.zh.html"}


@functools.cache
def chinese() -> dict[str, str]:
    text = (Path(__file__).parent / "zh.yaml").read_text(encoding="utf-8")
    return dict(yaml.load(text, Loader=yaml.BaseLoader))


def render(language: str, said: Any) -> str:
    """A stored sentence or a fixed phrase. What has no translation stays in English."""
    if not isinstance(said, dict):
        return (
            chinese().get(said, said) if language == "zh" and isinstance(said, str) else str(said)
        )
    if language == "en":
        return str(said["text"])
    values = {
        k: render(language, v) if isinstance(v, dict) else v for k, v in said["values"].items()
    }
    # A run's own template is never formatted, since a run may come from anyone.
    template = chinese().get(said["template"])
    try:
        return template.format(**values) if template else str(said["text"])
    except (KeyError, ValueError):
        return str(said["text"])
