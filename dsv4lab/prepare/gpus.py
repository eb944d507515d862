"""The machine's GPUs, from whichever of the makers' tools answers."""

from __future__ import annotations

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from dsv4lab.prepare import tools
from dsv4lab.prepare.tools import Output

# AMD's tools mean powers of two by these.
UNITS = {"B": 1, "KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}


@dataclass(frozen=True)
class Gpu:
    name: str | None = None
    architecture: str | None = None
    compute_units: int | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None


def _number(value: object, unit: int = 1) -> int | None:
    match = re.match(r"\d+", str(value).strip())
    return int(match[0]) * unit if match else None


def _dig(data: Any, *keys: str) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return None if data in ("N/A", "") else data


def _amount(field: Any) -> int | None:
    return _number(_dig(field, "value"), UNITS.get(_dig(field, "unit"), UNITS["MB"]))


def parse_rocminfo(output: Output) -> list[Gpu]:
    found = []
    for agent in re.split(r"^\s*Agent \d+\s*$", output.text, flags=re.MULTILINE)[1:]:
        # Reversed so that the first of each name wins: pools and ISAs reuse the agent's names.
        fields = dict(reversed(re.findall(r"^ *([^:\n]+):[ \t]*(.*?)\s*$", agent, re.MULTILINE)))
        if fields.get("Device Type") == "GPU":
            found.append(
                Gpu(
                    name=fields.get("Marketing Name") or None,
                    architecture=fields.get("Name"),
                    compute_units=_number(fields.get("Compute Unit")),
                    total_bytes=_number(fields.get("Size"), UNITS["KB"]),
                )
            )
    return found


def parse_rocm_smi(output: Output) -> list[Gpu]:
    data = output.json()
    return [
        Gpu(
            total_bytes=_number(_dig(card, "VRAM Total Memory (B)")),
            used_bytes=_number(_dig(card, "VRAM Total Used Memory (B)")),
        )
        for name, card in (data.items() if isinstance(data, dict) else ())
        if name.startswith("card")
    ]


def parse_amd_smi(output: Output) -> list[Gpu]:
    data = output.json()
    cards = data if isinstance(data, list) else _dig(data, "gpu_data") or []
    return [
        Gpu(
            name=_dig(card, "asic", "market_name"),
            architecture=_dig(card, "asic", "target_graphics_version"),
            compute_units=_number(_dig(card, "asic", "num_compute_units")),
            total_bytes=_amount(
                _dig(card, "mem_usage", "total_vram") or _dig(card, "vram", "size")
            ),
            used_bytes=_amount(_dig(card, "mem_usage", "used_vram")),
        )
        for card in cards
    ]


def parse_nvidia_smi(output: Output) -> list[Gpu]:
    rows = [[cell.strip() for cell in line.split(",")] for line in output.text.splitlines()]
    return [
        Gpu(
            name, f"sm{cap.replace('.', '')}", None, _number(total, 1 << 20), _number(used, 1 << 20)
        )
        for name, cap, total, used in (row for row in rows if len(row) == 4)
    ]


MEMORY_TOOLS: dict[str, Callable[[Output], list[Gpu]]] = {
    "rocm-smi --showmeminfo vram --json": parse_rocm_smi,
    "amd-smi metric --mem-usage --json": parse_amd_smi,
    "nvidia-smi --query-gpu=name,compute_cap,memory.total,memory.used "
    "--format=csv,noheader,nounits": parse_nvidia_smi,
}
TOOLS = {"rocminfo": parse_rocminfo, **MEMORY_TOOLS, "amd-smi static --json": parse_amd_smi}


def survey(timeout_s: float = 20) -> tuple[list[Gpu], dict[str, str]]:
    """The GPUs, and what became of each tool. An earlier tool's figure wins."""
    with ThreadPoolExecutor(len(TOOLS)) as pool:
        outputs = list(pool.map(lambda command: tools.run(command.split(), timeout_s), TOOLS))
    found: list[Gpu] = []
    states: dict[str, str] = {}
    for (command, parse), output in zip(TOOLS.items(), outputs, strict=True):
        seen = [] if output.problem else parse(output)
        states.setdefault(command.split()[0], output.problem or f"{len(seen)} GPUs")
        if not found:
            found = seen
        elif len(seen) == len(found):  # in a container one tool may see cards that another does not
            found = [_fill(gpu, other) for gpu, other in zip(found, seen, strict=True)]
    return found, states


def in_use(timeout_s: float = 10) -> list[Gpu]:
    """Each GPU's memory right now, from the first tool that tells."""
    for command, parse in MEMORY_TOOLS.items():
        if found := parse(tools.run(command.split(), timeout_s)):
            return found
    return []


def _fill(gpu: Gpu, other: Gpu) -> Gpu:
    return Gpu(**asdict(other) | {k: v for k, v in asdict(gpu).items() if v is not None})
