"""Splits work by rows, so that a fallback's temporary tensors do not grow with the prompt."""

from __future__ import annotations

ELEMENTS = 2**26  # 256 MiB in float32


def rows(count: int, elements_each: int) -> list[slice]:
    step = max(1, ELEMENTS // max(1, elements_each))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
