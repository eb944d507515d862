"""Values as people type them: 32K, 20GB, 2e10, 50%, 10min, "1024 1536 2048"."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from typing import Any

from dsv4lab.profile.document import Bare

NUMBER = r"(?:\d{1,3}(?:,\d{3})+|\d[\d_]*)(?:\.\d*)?(?:e[+-]?\d{1,2})?|\.\d+"
QUANTITY = re.compile(rf"\+?({NUMBER})\s*([a-z%]*)")
COUNT_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}
BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
TIME_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
DEPTH_NAMES = {"start": 0.0, "begin": 0.0, "middle": 0.5, "end": 1.0}
BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def _quantity(value: object, units: dict[str, Any], example: str) -> Decimal:
    match = QUANTITY.fullmatch(str(value).strip().lower()[:60])
    if not match or match[2] not in units:
        raise ValueError(f"{str(value)[:60]!r} is not {example}")
    return Decimal(re.sub("[,_]", "", match[1])) * Decimal(units[match[2]])


def count(value: object) -> int:
    """K and M are powers of two, in either case, as context lengths are."""
    number = _quantity(value, COUNT_UNITS, "a count such as 4096 or 32K")
    if number != int(number):
        raise ValueError(f"{str(value)!r} is not a whole number")
    return int(number)


def positive(value: object) -> int:
    if not 0 < (number := count(value)) < 1 << 31:
        raise ValueError(f"{str(value)!r} is not between 1 and 2 billion")
    return number


def gibibytes(value: object) -> int | float:
    """A plain number is in GiB already."""
    number = _quantity(
        value, {k: Decimal(v) / 2**30 for k, v in BYTE_UNITS.items()} | {"": 1}, "a size"
    )
    return int(number) if number == int(number) else float(number)


def size(value: object) -> int:
    """Bytes. GB is decimal; GiB and a lone G are binary, as vLLM reads them."""
    return int(_quantity(value, BYTE_UNITS, "a size such as 20GB, 1GiB or 2e10"))


def seconds(value: object) -> float:
    return float(_quantity(value, TIME_UNITS, "a duration such as 90, 90s or 10min"))


def share(value: object) -> float:
    number = _quantity(value, {"": 1, "%": "0.01"}, "a share such as 0.5 or 50%")
    if number > 1:
        raise ValueError(f"{str(value)!r} is over 1. Write 0.5 or 50%")
    return float(number)


def depth(value: object) -> float:
    name = str(value).strip().lower()
    return DEPTH_NAMES[name] if name in DEPTH_NAMES else share(value)


def many(value: object) -> list[Any]:
    """A list, from a list, one value, or text with commas or spaces between the values."""
    if isinstance(value, list | tuple | range):
        return list(value)
    if not isinstance(value, str):
        return [value]
    if re.search(r"\d,0\d\d(?!\d)", value):
        raise ValueError(f"{value!r} is ambiguous. Leave out the thousands separators")
    items = re.split(r"[\s,;，、]+", value.strip().strip("[]()"))
    return [Bare(item.strip("'\"")) for item in items if item]


def infer(value: Any) -> Any:
    """The type of a value that has no schema. A number with a leading zero stays text."""
    if isinstance(value, dict):
        return {str(key): infer(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [infer(item) for item in value]
    if not isinstance(value, Bare):
        return value
    text = str(value)
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    if re.fullmatch(r"-?(0|[1-9]\d{0,30})", text):
        return int(text)
    if re.fullmatch(r"-?((0|[1-9]\d{0,30})(\.\d+)?|\.\d+)([eE][+-]?\d{1,2})?", text):
        number = float(text)
        return int(number) if "e" in text.lower() and number == math.floor(number) else number
    if re.fullmatch(r"[1-9]\d{0,9}[Kk]", text):
        return count(text)
    return text
