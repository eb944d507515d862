"""The machine's GPUs, as the makers' own tools describe them. No tool knows every fact."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

from dsv4lab.base import files, processes
from dsv4lab.base.files import Json
from dsv4lab.base.processes import Output

UNITS = {"B": 1, "KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}  # the tools mean powers of two


@dataclass(frozen=True)
class Gpu:
    name: str | None = None
    architecture: str | None = None
    compute_units: int | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None

    def completed_by(self, other: "Gpu") -> "Gpu":
        """This card, with another tool's figures for the facts that it lacks."""
        known = {name: value for name, value in asdict(self).items() if value is not None}
        return replace(other, **known)


@dataclass(frozen=True)
class Tool:
    command: str
    parse: Callable[[Output], list[Gpu]]
    gives_used_memory: bool = False  # so it is also asked while a server runs

    @property
    def name(self) -> str:
        return self.command.split()[0]

    def run(self, timeout_s: float) -> Output:
        return processes.run(self.command.split(), timeout_s)


def _rocminfo(output: Output) -> list[Gpu]:
    cards = []
    for text in re.split(r"(?m)^\s*Agent \d+\s*$", output.text)[1:]:
        agent: dict[str, str] = {}
        for name, value in re.findall(r"(?m)^ *([^:\n]+):[ \t]*(.*?)\s*$", text):
            agent.setdefault(name, value)  # its pools and ISAs use the same names again
        if agent.get("Device Type") == "GPU":
            cards.append(
                Gpu(
                    name=_text(agent.get("Marketing Name")),
                    architecture=_text(agent.get("Name")),
                    compute_units=_number(agent.get("Compute Unit")),
                    total_bytes=_number(agent.get("Size"), UNITS["KB"]),
                )
            )
    return cards


def _rocm_smi(output: Output) -> list[Gpu]:
    return [
        Gpu(
            total_bytes=_number(card.get("VRAM Total Memory (B)")),
            used_bytes=_number(card.get("VRAM Total Used Memory (B)")),
        )
        for card in _json_cards(output)
    ]


def _amd_smi_metric(output: Output) -> list[Gpu]:
    return [
        Gpu(
            total_bytes=_amd_smi_bytes(card, "mem_usage", "total_vram"),
            used_bytes=_amd_smi_bytes(card, "mem_usage", "used_vram"),
        )
        for card in _json_cards(output)
    ]


def _amd_smi_static(output: Output) -> list[Gpu]:
    cards = []
    for card in _json_cards(output):
        asic = files.section(card, "asic")
        cards.append(
            Gpu(
                name=_text(asic.get("market_name")),
                architecture=_text(asic.get("target_graphics_version")),
                compute_units=_number(asic.get("num_compute_units")),
                total_bytes=_amd_smi_bytes(card, "vram", "size"),
            )
        )
    return cards


def _nvidia_smi(output: Output) -> list[Gpu]:
    cards = []
    for line in output.text.splitlines():
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) == 4:
            name, capability, total, used = cells
            cards.append(
                Gpu(
                    name=_text(name),
                    architecture=f"sm{capability.replace('.', '')}",
                    total_bytes=_number(total, UNITS["MB"]),
                    used_bytes=_number(used, UNITS["MB"]),
                )
            )
    return cards


# Where two tools give the same fact, the earlier one wins.
TOOLS = (
    Tool("rocminfo", _rocminfo),
    Tool("rocm-smi --showmeminfo vram --json", _rocm_smi, gives_used_memory=True),
    Tool("amd-smi metric --mem-usage --json", _amd_smi_metric, gives_used_memory=True),
    Tool(
        "nvidia-smi --query-gpu=name,compute_cap,memory.total,memory.used "
        "--format=csv,noheader,nounits",
        _nvidia_smi,
        gives_used_memory=True,
    ),
    Tool("amd-smi static --json", _amd_smi_static),
)


def find(timeout_s: float = 20) -> tuple[list[Gpu], dict[str, Output]]:
    """The machine's GPUs, and how each tool did, by the tool's name."""
    with ThreadPoolExecutor(len(TOOLS)) as pool:
        outputs = list(pool.map(lambda tool: tool.run(timeout_s), TOOLS))
    cards: list[Gpu] = []
    states: dict[str, Output] = {}
    for tool, output in zip(TOOLS, outputs, strict=True):
        seen = [] if output.problem else tool.parse(output)
        states.setdefault(tool.name, replace(output, text=f"{len(seen)} GPUs"))
        if not cards:
            cards = seen
        elif len(seen) == len(cards):  # in a container one tool may see cards that another does not
            cards = [card.completed_by(other) for card, other in zip(cards, seen, strict=True)]
    return cards, states


def in_use() -> list[Gpu]:
    """Each GPU's memory right now, from the first tool that answers."""
    for tool in TOOLS:
        cards = tool.parse(tool.run(timeout_s=10)) if tool.gives_used_memory else []
        if cards:
            return cards
    return []


def _json_cards(output: Output) -> list[Json]:
    """AMD's tools print a list of cards, or that list under gpu_data, or card0, card1 and so on."""
    data = output.json() or []
    if isinstance(data, dict):
        numbered = [card for name, card in data.items() if name.startswith("card")]
        data = data.get("gpu_data") or numbered
    return [files.section(card) for card in data]


def _amd_smi_bytes(card: Json, *keys: str) -> int | None:
    size = files.section(card, *keys)  # such as {"value": 2048, "unit": "MB"}
    return _number(size.get("value"), UNITS.get(size.get("unit", ""), UNITS["MB"]))


def _text(value: str | None) -> str | None:
    return None if value in ("N/A", "") else value


def _number(value: object, unit: int = 1) -> int | None:
    digits = re.match(r"\d+", str(value).strip())
    return int(digits[0]) * unit if digits else None
