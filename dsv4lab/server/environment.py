"""Looks at the machine, its GPUs and the engine's packages, and compares them with a study's."""

import json
import os
import platform
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from dsv4lab import workspace
from dsv4lab.base import files, privacy, processes
from dsv4lab.base.files import Json
from dsv4lab.base.processes import Output
from dsv4lab.conclusion import Conclusion, bytes_label, say
from dsv4lab.verdicts import Check

_FILE = files.data_beside(__file__, "environment.yaml")
TOOLS: list[Json] = _FILE["tools"]
DISTRIBUTIONS: dict[str, list[str]] = _FILE["distributions"]
LABELS: dict[str, str] = _FILE["packages"] | _FILE["gpu_facts"]
RELEVANT = re.compile("|".join(_FILE["variables"]))
NETWORK_KINDS = re.compile(r"nfs\d?|cifs|smb\d?|lustre|ceph|gpfs|.*(alinas|aliyun|ossfs|s3fs).*")
BOUNDLESS_BYTES = 500e12  # no local disk is this large; DSW's volume reports 1.0 PB
LARGE_BYTES = 10e9
UNITS = {"B": 1, "KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}  # AMD's tools mean powers of two

# These two run in the engine's interpreter. The first imports nothing heavy, so it still answers
# when importing torch hangs.
ASK_PACKAGES = """
import importlib.metadata as m, importlib.util as u, json, os, platform, sys
def version(*names):
    for name in names:
        try:
            return m.version(name)
        except m.PackageNotFoundError:
            pass
def folder(name):
    spec = u.find_spec(name)
    return spec.submodule_search_locations[0] if spec and spec.origin and spec.submodule_search_locations else None
print(json.dumps({
    **{name: version(*names) for name, names in json.loads(sys.argv[1]).items()},
    "python": platform.python_version(),
    "emulated": os.environ.get("DSV4LAB_EMULATED"),
    "folders": {name: folder(name) for name in ("vllm", "aiter", "triton_kernels")},
    "transformers_folder": folder("transformers"),
}))
"""  # noqa: E501
ASK_TORCH = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps({"hip": torch.version.hip, "cuda": torch.version.cuda, "gpus": [{
    "name": card.name or None,
    "architecture": getattr(card, "gcnArchName", "").split(":")[0] or None,
    "compute_units": card.multi_processor_count,
    "total_bytes": card.total_memory,
} for card in cards]}))
"""


@dataclass(frozen=True)
class Gpu:
    name: str | None = None
    architecture: str | None = None
    compute_units: int | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None


def _entries(layout: str, output: Output) -> list[Any]:
    """What a tool printed, as one mapping for each card."""
    if layout == "agents":
        agents = re.split(r"(?m)^\s*Agent \d+\s*$", output.text)[1:]
        # Reversed so that the first of each name wins: pools and ISAs reuse the agent's names.
        found = [dict(re.findall(r"(?m)^ *([^:\n]+):[ \t]*(.*?)\s*$", a)[::-1]) for a in agents]
        return [agent for agent in found if agent.get("Device Type") == "GPU"]
    if layout == "csv":
        rows = [[cell.strip() for cell in line.split(",")] for line in output.text.splitlines()]
        return [
            {"name": name, "architecture": f"sm{cap.replace('.', '')}", "total": size, "used": used}
            for name, cap, size, used in (row for row in rows if len(row) == 4)
        ]
    data = output.json() or []
    if isinstance(data, list):
        return data
    return data.get("gpu_data") or [card for name, card in data.items() if name.startswith("card")]


def _value(entry: Any, field: str, tool: Json) -> Any:
    """One field of a Gpu, from a card's entry. None if the tool does not know it."""
    *keys, last = tool["fields"][field].split("/")
    holder = files.section(entry, *keys)
    if field in ("name", "architecture"):
        return None if holder.get(last) in ("N/A", "") else holder.get(last)
    digits = re.match(r"\d+", str(holder.get(last)).strip())
    unit = UNITS.get(holder.get("unit", ""), UNITS[tool["unit"]]) if "bytes" in field else 1
    return int(digits[0]) * unit if digits else None


def parse(tool: Json, output: Output) -> list[Gpu]:
    """The cards in the output of one of TOOLS."""
    entries = _entries(tool["layout"], output)
    return [Gpu(**{name: _value(e, name, tool) for name in tool["fields"]}) for e in entries]


def find_gpus(timeout_s: float = 20) -> tuple[list[Gpu], dict[str, Output]]:
    """The machine's GPUs, and how each maker's tool did. An earlier tool's figure wins."""
    commands = [tool["command"].split() for tool in TOOLS]
    with ThreadPoolExecutor(len(TOOLS)) as pool:
        outputs = list(pool.map(lambda command: processes.run(command, timeout_s), commands))
    found: list[Gpu] = []
    tools: dict[str, Output] = {}
    for tool, command, output in zip(TOOLS, commands, outputs, strict=True):
        seen = [] if output.problem else parse(tool, output)
        tools.setdefault(command[0], replace(output, text=f"{len(seen)} GPUs"))
        if not found:
            found = seen
        elif len(seen) == len(found):  # in a container one tool may see cards that another does not
            known = [{k: v for k, v in asdict(gpu).items() if v is not None} for gpu in found]
            found = [replace(gpu, **fields) for gpu, fields in zip(seen, known, strict=True)]
    return found, tools


def gpus_in_use() -> list[Gpu]:
    """Each GPU's memory right now, from the first tool that answers."""
    for tool in (tool for tool in TOOLS if "used_bytes" in tool["fields"]):
        if found := parse(tool, processes.run(tool["command"].split(), timeout_s=10)):
            return found
    return []


def _ask_packages(python: str, timeout_s: float) -> Output:
    output = processes.run([python, "-c", ASK_PACKAGES, json.dumps(DISTRIBUTIONS)], timeout_s)
    if output.json():
        return Output(output.text)
    return output if output.problem else Output(problem="no answer", broken=True)


def packages(python: str) -> Json:
    """Versions and folders of the packages in an interpreter, without importing them."""
    output = _ask_packages(python, timeout_s=30)
    return output.json() or {"problem": output.problem}


def free_bytes(path: Path) -> int:
    """The free space where `path` is, or would be made."""
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def network_volume(path: Path, size_bytes: int) -> str | None:
    """A warning if large files are to go on a network volume, whose free space means little."""
    path = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    remote = NETWORK_KINDS.fullmatch(kind) or free_bytes(path) > BOUNDLESS_BYTES
    if not remote or size_bytes < LARGE_BYTES:
        return None
    return (
        f"{path} is on a network volume, and is to hold {bytes_label(size_bytes)}. Such a volume "
        "can have a quota far below the free space that it reports: on DSW it is 100 GB, and an "
        "instance has crashed on passing it. Loading is slower too. Use the local disk."
    )


def ram_bytes() -> tuple[int, int]:
    """Total and available RAM. In a container the control group's limit is the real total."""
    memory = psutil.virtual_memory()
    total = memory.total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limit = Path("/sys/fs/cgroup", name)
        if limit.exists() and limit.read_text().strip().isdigit():
            total = min(total, int(limit.read_text()))
    return total, min(memory.available, total)


def host() -> Json:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.machine()
    return {"processor": processor, "cores": len(os.sched_getaffinity(0))}


def collect(
    python: str | None, study: str = "dsw", timeout_s: float = 60, *, image: Json | None = None
) -> Json:
    """A report on the machine and the engine, with secrets masked.

    `python` is the engine's interpreter, if any. `image` holds the versions in its container.
    """
    with ThreadPoolExecutor(1) as pool:
        finding = pool.submit(find_gpus, min(timeout_s, 20))
        asked = _ask_packages(python, timeout_s) if python else Output(problem="not found")
        engine = asked.json() or {}
        if image is not None:
            engine, asked = dict(image), Output(problem="in a container")
        torch = asked if asked.problem else Output(problem="not installed")
        if python and engine.get("torch"):
            torch = processes.run([python, "-c", ASK_TORCH], timeout_s)
        cards, tools = finding.result()
    seen_by_torch = torch.json() or {}
    engine.pop("folders", None)
    tools = {"engine": replace(asked, text="ok"), "import torch": replace(torch, text="ok")} | tools
    total_bytes, available_bytes = ram_bytes()
    folders = {"outputs": workspace.outputs(), "cache": workspace.cache(), "shm": Path("/dev/shm")}
    if model_dir := os.environ.get("MODEL_DIR"):
        folders["MODEL_DIR"] = Path(model_dir).absolute()
    variables = {name: value for name, value in sorted(os.environ.items()) if RELEVANT.match(name)}
    report: Json = {
        "workbench_python": platform.python_version(),
        "system": platform.platform(),
        **host(),
        "ram_bytes": total_bytes,
        "ram_available_bytes": available_bytes,
        "free_bytes": {name: free_bytes(path) for name, path in folders.items()},
        "engine": {"interpreter": python, **engine}
        | {name: seen_by_torch.get(name) for name in ("hip", "cuda")},
        "gpus": [asdict(card) for card in cards] or seen_by_torch.get("gpus", []),
        "tools": {name: output.problem or output.text for name, output in tools.items()},
        "broken_tools": [name for name, output in tools.items() if output.broken],
        "variables": privacy.mask_variables(variables),
    }
    reference = files.read_json(workspace.shipped("env_report") / "reference" / f"{study}.json")
    report |= {"study": reference["study"], "differences": differences(report, reference["facts"])}
    return privacy.redact(report)


def differences(report: Json, reference: Json) -> list[Json]:
    """The versions and GPU facts in which this machine differs from a study's."""
    first = (report["gpus"] or [{}])[0]
    known = report["engine"] | {f"gpu_{name}": value for name, value in first.items()}
    here = dict.fromkeys(LABELS) | known | {"gpu_count": len(report["gpus"])}

    def same(ours: Any, theirs: Any) -> bool:
        if theirs == "installed":
            return ours is not None
        return bool(ours == theirs) or str(ours).startswith((f"{theirs}+", f"{theirs}-"))

    return [
        {"what": LABELS[name], "here": "none" if here[name] is None else here[name], "study": value}
        for name, value in reference.items()
        if not same(here[name], value)
    ]


def hardware(report: Json) -> str:
    kinds = Counter(card["name"] or card["architecture"] or "GPU" for card in report["gpus"])
    cards = ", ".join(f"{count} x {name}" for name, count in kinds.items())
    real = cards or f"{report['cores']} CPU cores ({report['processor']})"
    emulated = report.get("engine", {}).get("emulated")
    return f"{real} with an emulated {emulated}" if emulated else real


def rows(report: Json) -> list[Json]:
    """The report as a flat table."""
    engine, free = report["engine"], report["free_bytes"]
    ram, available = bytes_label(report["ram_bytes"]), bytes_label(report["ram_available_bytes"])
    table = {
        "System": report["system"],
        "Processor": f"{report['processor']}, {report['cores']} cores",
        "RAM": f"{ram}, {available} available",
        **{f"Free in {'/dev/shm' if k == 'shm' else k}": bytes_label(v) for k, v in free.items()},
        "Workbench Python": report["workbench_python"],
        "Engine interpreter": engine["interpreter"],
        **{f"Engine {label}": engine.get(k) for k, label in _FILE["packages"].items()},
    }
    for index, card in enumerate(report["gpus"]):
        parts = [
            card["name"],
            card["architecture"],
            card["compute_units"] and f"{card['compute_units']} compute units",
            card["total_bytes"] and f"{card['total_bytes'] / 2**30:.0f} GiB",
            card.get("used_bytes") and f"{card['used_bytes'] / 2**30:.1f} GiB in use",
        ]
        table[f"GPU {index}"] = ", ".join(filter(None, parts))
    table |= {f"Tool: {name}": state for name, state in report["tools"].items()}
    table |= {f"${name}": value for name, value in report["variables"].items()}
    return [{"what": what, "value": value or "none"} for what, value in table.items()]


def as_text(report: Json) -> str:
    table = rows(report)
    width = max(len(row["what"]) for row in table)
    lines = [f"{row['what']:{width}}  {row['value']}" for row in table]
    lines += ["", f"Differences from {report['study']}:"]
    differing = "  {what}: {here} here, {study} there"
    lines += [differing.format(**row) for row in report["differences"]] or ["  none"]
    return "\n".join(lines) + "\n"


def save(report: Json, folder: Path | None = None) -> Path:
    folder = folder or workspace.repro_dir() / "env_report"
    files.write_json(folder / "env_report.json", report)
    files.write(folder / "env_report.txt", as_text(report))
    return folder


def conclude(report: Json) -> Conclusion:
    differing = ", ".join(row["what"] for row in report["differences"])
    study = say(report["study"])
    lines = [say("This machine has {hardware}.", hardware=hardware(report))]
    if differing:
        lines.append(say("It differs from {study} in: {what}.", study=study, what=differing))
    else:
        lines.append(say("It matches {study}.", study=study))
    broken = report.get("broken_tools", ())
    warnings = [
        say("{tool} did not work: {state}", tool=name, state=report["tools"][name])
        for name in broken
    ]
    return Conclusion(lines, warnings, checks=_checks(report))


def _checks(report: Json) -> list[Check]:
    """A report passes when it is whole. A machine that differs from the study's is no fault."""
    checks = [Check.fact(say("this machine"), True)]
    engine, broken = report.get("engine", {}), report.get("broken_tools", ())
    name = say("the engine's packages")
    if "engine" in broken or "import torch" in broken:
        checks.append(
            Check.not_made(name, say("Mend the engine's interpreter, and run this again."))
        )
    elif not engine.get("python"):
        checks.append(Check.not_offered(name, say("No engine runs on this machine itself.")))
    else:
        checks.append(Check.fact(name, True))
    if engine.get("hip") and not report["gpus"]:
        why = say("The engine is built for ROCm, and neither it nor any tool sees a GPU.")
        checks.append(Check.not_made(say("the GPU"), why))
    return checks
