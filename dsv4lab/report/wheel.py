"""The running workbench as a wheel. It is on no index, so a bundle has to bring it along."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from dsv4lab import experiments, workspace
from dsv4lab.base import files
from dsv4lab.base.publishing import Scrubber
from dsv4lab.report import published

# A checkout's notebooks/ may also hold the user's own, which are not ours to pass on.
OF_NO_STAGE = ("00_start_here", "find_the_cause", "gather_runs", "template")


def write(folder: Path) -> Path:
    """Write the wheel into the folder, and return its path."""
    name = f"dsv4lab-{workspace.version()}"
    contents = _package_files() | _shipped_files()
    for file, text in _metadata().items():
        contents[f"{name}.dist-info/{file}"] = f"{text}\n".encode()
    record = f"{name}.dist-info/RECORD"
    lines = [f"{file},sha256={_digest(data)},{len(data)}\n" for file, data in contents.items()]
    contents[record] = "".join([*lines, f"{record},,\n"]).encode()

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, data in contents.items():
            wheel.writestr(file, data, zipfile.ZIP_DEFLATED, compresslevel=1)
    return path


def cleaned(notebook: Path, scrub: Scrubber) -> str:
    """A notebook's text, scrubbed and without its outputs."""
    book = files.read_json(notebook)
    for cell in book["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    book["metadata"].pop("widgets", None)
    return files.json_text(scrub.data(book))


def _package_files() -> dict[str, bytes]:
    return {
        str(path.relative_to(workspace.PACKAGE.parent)): path.read_bytes()
        for path in sorted(workspace.PACKAGE.rglob("[!.]*"))
        if path.is_file() and "__pycache__" not in path.parts
    }


def _shipped_files() -> dict[str, bytes]:
    """What ships beside the package. The user may have edited it, so it is scrubbed."""
    names = [f"params/{name}.yaml" for name in workspace.PROFILES]
    names += [f"env_report/reference/{name}.json" for name in published.names()]
    names += [f"notebooks/{stage.notebook}" for stage in experiments.every().values()]
    names += [f"notebooks/{name}.ipynb" for name in OF_NO_STAGE]
    scrub = Scrubber()
    contents = {}
    for name in names:
        path = workspace.shipped(name)
        if not path.is_file():
            continue
        is_notebook = path.suffix == ".ipynb"
        text = cleaned(path, scrub) if is_notebook else scrub(files.as_text(path.read_bytes()))
        contents[f"dsv4lab_shipped/{name}"] = text.encode()
    return contents


def _metadata() -> dict[str, str]:
    """The text files of the wheel's dist-info folder, by name."""
    installed = metadata.distribution("dsv4lab").metadata
    lines = ["Metadata-Version: 2.1", "Name: dsv4lab", f"Version: {workspace.version()}"]
    for key in ("Requires-Python", "Provides-Extra", "Requires-Dist"):
        lines += [f"{key}: {value}" for value in installed.get_all(key, [])]
    return {
        "METADATA": "\n".join(lines),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: dsv4lab\nRoot-Is-Purelib: true\nTag: py3-none-any",
        "entry_points.txt": "[console_scripts]\ndsv4lab = dsv4lab.cli:main",
    }


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
