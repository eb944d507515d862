"""The names of an overlay and of our runtime files. Record ids and stored tryouts hash them.

A file of runtime/ is named by its code alone. So after a change to a comment or a docstring, a
patched run still resumes and a tryout of the kernels still holds. After a change to the code,
neither does.

Stored runs name a file by the checksum of its whole text. So released_runtime.yaml keeps that
checksum, and a file whose code is still the same goes by it.
"""

import ast
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.patches import RUNTIME, RUNTIME_IN_OVERLAY, read_source


def of_overlay(contents: Mapping[str, bytes]) -> str:
    """A name for an overlay's files, the same on every machine."""
    return files.digest({path: checksum(path, content) for path, content in contents.items()})


def checksum(path: str, content: bytes) -> str:
    """What stands for a file of an overlay in a hash. Anyone else's file goes by its bytes."""
    if _is_our_runtime_file(path, content):
        return of_runtime_file(_in_runtime(path))
    return hashlib.sha256(content).hexdigest()


def _in_runtime(path: str) -> Path:
    return RUNTIME / path.removeprefix(RUNTIME_IN_OVERLAY)


def _is_our_runtime_file(path: str, content: bytes) -> bool:
    """Whether it is a copy of a file of runtime/, which neither a pack nor the user has changed."""
    if not (path.startswith(RUNTIME_IN_OVERLAY) and _in_runtime(path).is_file()):
        return False
    return read_source(_in_runtime(path)).encode() == content


def of_runtime() -> list[str]:
    """What stands for each file of runtime/ in a hash, in the order of their paths."""
    return [of_runtime_file(file) for file in sorted(RUNTIME.rglob("*.py"))]


def of_runtime_file(file: Path) -> str:
    """The file's released checksum if its code is still the same, or else a digest of its code."""
    code = files.digest(code_of(read_source(file)))
    return _released().get(code, code)


@functools.cache
def _released() -> dict[str, str]:
    return dict(files.data_beside(__file__, "released_runtime.yaml"))


@functools.cache
def code_of(text: str) -> str:
    """Python's syntax tree as text, without comments, docstrings or layout.

    `x = 1  # one` gives `Module(body=[Assign(targets=[Name(id='x', ctx=Store())], value=1)])`.
    Unlike `ast.dump`, this is the same from Python 3.11 to 3.14. Never change its form.
    """
    return _written(ast.parse(text))


def _written(node: object) -> str:
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, list):
        return f"[{', '.join(map(_written, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = []
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            value = [item for item in value if not _is_idle(item, node)]
        if value is not None and value != []:  # a newer Python adds fields, which are empty
            fields.append(f"{name}={_written(value)}")
    return f"{type(node).__name__}({', '.join(fields)})"


def _is_idle(node: object, parent: ast.AST) -> bool:
    """Whether it is a docstring, or the empty text that Python 3.12 may leave in an f-string."""
    match node:
        case ast.Expr(value=ast.Constant(value=str())):
            return True
        case ast.Constant(value=""):
            return isinstance(parent, ast.JoinedStr)
    return False
