"""A Jupyter workbench for bringing up DeepSeek-V4-Flash on vLLM. docs/api.md shows how."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dsv4lab.notebook import open, use
    from dsv4lab.runs.framing import frame

__all__ = ["frame", "open", "use"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a command pays only for what it imports itself.
    if name in __all__:
        module = "runs.framing" if name == "frame" else "notebook"
        return getattr(importlib.import_module(f"dsv4lab.{module}"), name)
    raise AttributeError(f"module 'dsv4lab' has no attribute {name!r}")
