"""The report on this machine and its engine, and how they differ from a published study's.

report = environment.collect(python, "dsw")
environment.save(report)  # env_report.json and env_report.txt
"""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import TypedDict

from dsv4lab import workspace
from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.base.processes import Output
from dsv4lab.conclusion import Conclusion, bytes_label, say
from dsv4lab.server.machine import gpus, host
from dsv4lab.server.machine import packages as interpreter
from dsv4lab.server.machine.gpus import Gpu as Gpu
from dsv4lab.server.machine.variables import REPORTED
from dsv4lab.verdicts import Check

LABELS = interpreter.LABELS | {
    "gpu_architecture": "GPU architecture",
    "gpu_compute_units": "GPU compute units",
    "gpu_count": "GPUs",
}
# The two entries of a report's `tools` that ask the engine's interpreter
ENGINE = "engine"
TORCH = "import torch"
ANY_VERSION = "installed"  # in a study's facts, for a package whose version it does not give


class Difference(TypedDict):
    what: str
    here: object
    study: object


class Row(TypedDict):
    what: str
    value: str


def collect(
    python: str | None, study: str = "dsw", timeout_s: float = 60, *, image: Json | None = None
) -> Json:
    """A report on the machine and the engine, with secrets masked.

    `python` is the engine's interpreter, if any. `image` holds the versions in its container.
    """
    with ThreadPoolExecutor(1) as pool:
        finding_gpus = pool.submit(gpus.find, min(timeout_s, 20))
        outputs = _ask_the_engine(python, timeout_s, image)
        cards, gpu_tools = finding_gpus.result()
    versions = dict(image or outputs[ENGINE].json() or {})
    versions.pop("folders", None)
    by_torch = outputs[TORCH].json() or {}
    versions |= {"hip": by_torch.get("hip"), "cuda": by_torch.get("cuda")}
    states = {name: output.problem or "ok" for name, output in outputs.items()}
    states |= {name: output.problem or output.text for name, output in gpu_tools.items()}
    total_bytes, available_bytes = host.ram_bytes()
    variables = {name: value for name, value in sorted(os.environ.items()) if REPORTED.match(name)}
    report: Json = {
        "workbench_python": platform.python_version(),
        "system": platform.platform(),
        "processor": host.processor(),
        "cores": host.cores(),
        "ram_bytes": total_bytes,
        "ram_available_bytes": available_bytes,
        "free_bytes": _free_bytes(),
        "engine": {"interpreter": python, **versions},
        "gpus": [asdict(card) for card in cards] or by_torch.get("gpus", []),
        "tools": states,
        "broken_tools": [name for name, output in (outputs | gpu_tools).items() if output.broken],
        "variables": privacy.mask_variables(variables),
    }
    reference = files.read_json(workspace.shipped("env_report") / "reference" / f"{study}.json")
    report["study"] = reference["study"]
    report["differences"] = differences(report, reference["facts"])
    return privacy.redact(report)


def _ask_the_engine(python: str | None, timeout_s: float, image: Json | None) -> dict[str, Output]:
    """What the interpreter says of its packages, and then what its torch says of the GPUs."""
    if image is not None:
        return dict.fromkeys((ENGINE, TORCH), Output(problem="in a container"))
    if not python:
        return dict.fromkeys((ENGINE, TORCH), Output(problem="not found"))
    listed = interpreter.ask(python, timeout_s)
    if listed.problem:
        return dict.fromkeys((ENGINE, TORCH), listed)
    if not listed.json().get("torch"):
        return {ENGINE: listed, TORCH: Output(problem="not installed")}
    return {ENGINE: listed, TORCH: interpreter.ask_torch(python, timeout_s)}


def _free_bytes() -> dict[str, int]:
    folders = {"outputs": workspace.outputs(), "cache": workspace.cache(), "shm": Path("/dev/shm")}
    if model_dir := os.environ.get("MODEL_DIR"):
        folders["MODEL_DIR"] = Path(model_dir).absolute()
    return {name: host.free_bytes(path) for name, path in folders.items()}


def differences(report: Json, reference: Json) -> list[Difference]:
    """The versions and GPU facts in which this machine differs from a study's."""
    facts = report["engine"] | {"gpu_count": len(report["gpus"])}
    if report["gpus"]:
        facts |= {f"gpu_{name}": value for name, value in report["gpus"][0].items()}
    differing = []
    for name, in_the_study in reference.items():
        here = facts.get(name)
        if not _matches(here, in_the_study):
            shown = "none" if here is None else here
            differing.append(Difference(what=LABELS[name], here=shown, study=in_the_study))
    return differing


def _matches(here: object, in_the_study: object) -> bool:
    """A build's suffix does not count, so 2.10.0+rocm7 matches 2.10.0."""
    if in_the_study == ANY_VERSION:
        return here is not None
    return here == in_the_study or str(here).startswith((f"{in_the_study}+", f"{in_the_study}-"))


def rows(report: Json) -> list[Row]:
    """The report as a flat table."""
    ram = bytes_label(report["ram_bytes"])
    table = {
        "System": report["system"],
        "Processor": f"{report['processor']}, {report['cores']} cores",
        "RAM": f"{ram}, {bytes_label(report['ram_available_bytes'])} available",
    }
    for name, free_bytes in report["free_bytes"].items():
        place = "/dev/shm" if name == "shm" else name
        table[f"Free in {place}"] = bytes_label(free_bytes)
    table["Workbench Python"] = report["workbench_python"]
    table["Engine interpreter"] = report["engine"]["interpreter"]
    for name, label in interpreter.LABELS.items():
        table[f"Engine {label}"] = report["engine"].get(name)
    for index, card in enumerate(report["gpus"]):
        table[f"GPU {index}"] = _described(Gpu(**card))
    table |= {f"Tool: {name}": state for name, state in report["tools"].items()}
    table |= {f"${name}": value for name, value in report["variables"].items()}
    return [Row(what=what, value=value or "none") for what, value in table.items()]


def _described(card: Gpu) -> str:
    parts = [name for name in (card.name, card.architecture) if name]
    if card.compute_units:
        parts.append(f"{card.compute_units} compute units")
    if card.total_bytes:
        parts.append(f"{card.total_bytes / 2**30:.0f} GiB")
    if card.used_bytes:
        parts.append(f"{card.used_bytes / 2**30:.1f} GiB in use")
    return ", ".join(parts)


def as_text(report: Json) -> str:
    from tabulate import tabulate

    # Without disable_numparse, the version 3.10 would be shown as 3.1.
    table = tabulate(rows(report), tablefmt="plain", disable_numparse=True)
    differing = [
        f"  {row['what']}: {row['here']} here, {row['study']} there"
        for row in report["differences"]
    ]
    lines = [table, "", f"Differences from {report['study']}:", *(differing or ["  none"])]
    return "\n".join(lines) + "\n"


def save(report: Json, folder: Path | None = None) -> Path:
    folder = folder or workspace.repro_dir() / "env_report"
    files.write_json(folder / "env_report.json", report)
    files.write(folder / "env_report.txt", as_text(report))
    return folder


def conclude(report: Json) -> Conclusion:
    cards = [Gpu(**card) for card in report["gpus"]]
    emulated = report.get("engine", {}).get("emulated")
    hardware = host.hardware(cards, report["cores"], report["processor"], emulated)
    lines = [say("This machine has {hardware}.", hardware=hardware)]
    study = say(report["study"])
    if differing := ", ".join(row["what"] for row in report["differences"]):
        lines.append(say("It differs from {study} in: {what}.", study=study, what=differing))
    else:
        lines.append(say("It matches {study}.", study=study))
    warnings = [
        say("{tool} did not work: {state}", tool=name, state=report["tools"][name])
        for name in report.get("broken_tools", ())
    ]
    return Conclusion(lines, warnings, checks=_checks(report))


def _checks(report: Json) -> list[Check]:
    """A report passes when it is whole. A machine that differs from the study's is no fault."""
    checks = [Check.fact(say("this machine"), True)]
    engine = report.get("engine", {})
    broken = report.get("broken_tools", ())
    name = say("the engine's packages")
    if ENGINE in broken or TORCH in broken:
        why = say("Mend the engine's interpreter, and run this again.")
        checks.append(Check.not_made(name, why))
    elif not engine.get("python"):
        checks.append(Check.not_offered(name, say("No engine runs on this machine itself.")))
    else:
        checks.append(Check.fact(name, True))
    if engine.get("hip") and not report["gpus"]:
        why = say("The engine is built for ROCm, and neither it nor any tool sees a GPU.")
        checks.append(Check.not_made(say("the GPU"), why))
    return checks
