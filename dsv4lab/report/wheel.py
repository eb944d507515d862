"""The running workbench as a wheel. It is on no index, so a bundle has to bring it along."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from dsv4lab import experiments, workspace
from dsv4lab.base import files
from dsv4lab.base.privacy import Scrubber
from dsv4lab.report import published

# A checkout's notebooks/ may also hold the user's own, which are not ours to pass on.
OF_NO_STAGE = ("00_start_here", "gather_runs", "template")


def _contents() -> dict[str, bytes]:
    """The package's files, and those that ship beside it.

    In a checkout the user may have edited the profiles and notebooks, so these are scrubbed.
    """
    paths = (path for path in sorted(workspace.PACKAGE.rglob("[!.]*")) if path.is_file())
    found = {
        str(path.relative_to(workspace.PACKAGE.parent)): path.read_bytes()
        for path in paths
        if "__pycache__" not in path.parts
    }
    scrub, beside = Scrubber(), [f"params/{name}.yaml" for name in workspace.PROFILES]
    beside += [f"env_report/reference/{name}.json" for name in published.names()]
    beside += [f"notebooks/{stage.notebook}" for stage in experiments.every().values()]
    beside += [f"notebooks/{name}.ipynb" for name in OF_NO_STAGE]
    for name in beside:
        if (path := workspace.shipped(name)).is_file():
            is_notebook = path.suffix == ".ipynb"
            text = cleaned(path, scrub) if is_notebook else scrub(path.read_text("utf-8"))
            found[f"dsv4lab_shipped/{name}"] = text.encode()
    return found


def cleaned(notebook: Path, scrub: Scrubber) -> str:
    """A notebook's text, scrubbed and without its outputs."""
    book = files.read_json(notebook)
    for cell in (cell for cell in book["cells"] if cell["cell_type"] == "code"):
        cell.update(outputs=[], execution_count=None)
    book["metadata"].pop("widgets", None)
    return files.json_text(scrub.data(book))


def write(folder: Path) -> Path:
    """Write the wheel into the folder, and return its path."""
    version, installed = workspace.version(), metadata.distribution("dsv4lab")
    contents = _contents()
    head = ["Metadata-Version: 2.1", "Name: dsv4lab", f"Version: {version}"]
    for key in ("Requires-Python", "Provides-Extra", "Requires-Dist"):
        head += [f"{key}: {value}" for value in installed.metadata.get_all(key) or ()]
    info = f"dsv4lab-{version}.dist-info"
    texts = {
        "METADATA": "\n".join(head),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: dsv4lab\nRoot-Is-Purelib: true\nTag: py3-none-any",
        "entry_points.txt": "[console_scripts]\ndsv4lab = dsv4lab.cli:main",
    }
    contents |= {f"{info}/{name}": f"{text}\n".encode() for name, text in texts.items()}
    listed = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in contents.items()]
    contents[f"{info}/RECORD"] = "".join([*listed, f"{info}/RECORD,,\n"]).encode()
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"dsv4lab-{version}-py3-none-any.whl", "w") as wheel:
        for name, data in contents.items():
            wheel.writestr(name, data, zipfile.ZIP_DEFLATED, compresslevel=1)
    return path


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
