"""The packages of an engine's interpreter. It is asked in a process of its own."""

import json

from dsv4lab.base import files, processes
from dsv4lab.base.files import Json
from dsv4lab.base.processes import Output

_FILE = files.data_beside(__file__, "../environment.yaml")
LABELS: dict[str, str] = _FILE["packages"]
DISTRIBUTIONS: dict[str, list[str]] = _FILE["distributions"]

# It imports nothing heavy, so it still answers when importing torch hangs.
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


def ask(python: str, timeout_s: float) -> Output:
    """Run ASK_PACKAGES. An interpreter that prints no JSON counts as broken."""
    output = processes.run([python, "-c", ASK_PACKAGES, json.dumps(DISTRIBUTIONS)], timeout_s)
    if output.json():
        return Output(output.text)
    return output if output.problem else Output(problem="no answer", broken=True)


def ask_torch(python: str, timeout_s: float) -> Output:
    """Run ASK_TORCH, which gives the GPUs as torch sees them. Importing torch is slow."""
    return processes.run([python, "-c", ASK_TORCH], timeout_s)


def of(python: str) -> Json:
    """Versions and folders of the packages in an interpreter, without importing them."""
    output = ask(python, timeout_s=30)
    return output.json() or {"problem": output.problem}
