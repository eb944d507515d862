"""A Jupyter workbench for bringing up DeepSeek-V4-Flash on vLLM.

docs/architecture.md lists the public API.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dsv4lab.notebook import open

__all__ = ["open"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a command pays only for what it imports itself.
    if name == "open":
        from dsv4lab.notebook import open

        return open
    raise AttributeError(f"module 'dsv4lab' has no attribute {name!r}")
