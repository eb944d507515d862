"""Notes which of the overlay's changed code a server runs. ../../reach.py reads the notes.

A changed file is compiled with a call before each changed statement, and Triton's launcher notes
the changed kernels. A place is written down at once, so a killed server loses nothing. After that
it costs one lookup in a set. The notes of the server that logs to logs/NAME.log in a run's folder:

    reach/NAME.json    the overlay, and its places
    reach/NAME.txt     a line for each place that ran: its phase, and its index among the places
"""

from __future__ import annotations

import ast
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from emulation import after, load_with, places

PROBE = "__rehearsal_probe__"  # the name of `note` in each changed module


class Notes:
    """The file of notes, which every process of a server appends to."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.phase = "start"
        self.noted: set[int] = set()

    def add(self, index: int) -> None:
        self.noted.add(index)
        with self.file.open("a") as notes:
            notes.write(f"{self.phase} {index}\n")

    def begin_serving(self) -> None:
        self.phase = "request"
        self.noted.clear()


_notes: Notes
_kernels: dict[tuple[str, int], int] = {}  # each changed kernel's index, by file and first line
_launched: set[Callable] = set()


def note(index: int) -> None:
    if index not in _notes.noted:
        _notes.add(index)


# What torch.compiler.assume_constant_result does, without importing torch in every process.
# torch.compile then calls the probe while it traces, and leaves it out of the graph.
note._dynamo_marked_constant = True


class _InsertProbes(ast.NodeTransformer):
    def __init__(self, indices: dict[ast.stmt, int]) -> None:
        self.indices = indices

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        if isinstance(node, ast.expr):
            return node
        self.generic_visit(node)
        if node not in self.indices:
            return node
        call = ast.Call(ast.Name(PROBE, ast.Load()), [ast.Constant(self.indices[node])], [])
        return [ast.copy_location(ast.Expr(call), node), node]


class _ProbingLoader(SourceFileLoader):
    """Compiles a module with its probes. It neither reads nor writes cached bytecode."""

    def __init__(self, name: str, path: str, changed: set[int], first_index: int) -> None:
        super().__init__(name, path)
        self.changed = changed
        self.first_index = first_index

    def get_code(self, name: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path), self.path)
        indices = {}
        for index, place in enumerate(places.find(tree, self.changed), self.first_index):
            if place.kind == "kernel":
                _kernels[self.path, place.node.decorator_list[0].lineno] = index
            else:
                indices[place.node] = index
        _InsertProbes(indices).visit(tree)
        return compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        setattr(module, PROBE, note)
        super().exec_module(module)


def _called_kernels(function: Callable) -> Iterator[Callable]:
    """The Triton functions that a kernel's code names, directly or as a module's attribute."""
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    for module in [value for value in values if isinstance(value, ModuleType)]:
        values += [vars(module).get(name) for name in names]
    for value in values:
        if isinstance(value, sys.modules["triton.runtime.jit"].KernelInterface):
            yield _python_function(value)


def _python_function(kernel: Any) -> Callable:
    while hasattr(kernel, "fn"):  # through an autotuner or a heuristic
        kernel = kernel.fn
    return kernel


def _note_kernel(function: Callable) -> None:
    _launched.add(function)
    code = function.__code__
    index = _kernels.get((code.co_filename, code.co_firstlineno))
    if index is not None:
        note(index)
    for called in _called_kernels(function):
        if called not in _launched:
            _note_kernel(called)


def _watch_launches(launcher: type) -> None:
    run = launcher.run

    @functools.wraps(run)
    def noting(kernel: Any, *arguments: Any, **options: Any) -> Any:
        if kernel.fn not in _launched and not options.get("warmup"):  # a warm-up only compiles
            _note_kernel(kernel.fn)
        return run(kernel, *arguments, **options)

    launcher.run = noting


def _watch_the_start(gpu_worker: Any) -> None:
    """Warming up is the last step of a worker's start. What runs after it serves a request."""
    warm_up = gpu_worker.Worker.compile_or_warm_up_model

    @functools.wraps(warm_up)
    def then_serve(worker: Any, *arguments: Any, **options: Any) -> Any:
        result = warm_up(worker, *arguments, **options)
        _notes.begin_serving()
        _launched.clear()
        return result

    gpu_worker.Worker.compile_or_warm_up_model = then_serve


def _server_log() -> Path | None:
    """The log in a run's folder, if this process is part of a server that writes to one."""
    output = Path(os.path.realpath("/proc/self/fd/1"))
    if output.parent.name == "logs" and (output.parent.parent / "run.json").is_file():
        return output
    return None


def _diffs(overlay: Path) -> dict[str, str]:
    """The diff of each changed Python file, by its path in the overlay."""
    folder = overlay / "diffs"
    found = {}
    for file in sorted(folder.rglob("*.py.diff")):
        found[str(file.relative_to(folder).with_suffix(""))] = file.read_text(encoding="utf-8")
    return found


def _describe(overlay: Path, diffs: dict[str, str], file: Path) -> None:
    """Lists the places. The server's first process does it, before it starts any other."""
    rows = []
    for path, diff in diffs.items():
        tree = ast.parse((overlay / path).read_bytes())
        is_new = diff.startswith("--- /dev/null")
        for place in places.find(tree, places.changed_lines(diff)):
            rows.append({"path": path, "lines": place.lines, "kind": place.kind, "new": is_new})
    described = {"rehearsal": os.environ.get("REHEARSAL_ID"), "overlay": str(overlay)}
    file.parent.mkdir(exist_ok=True)
    unfinished = file.with_suffix(f".{os.getpid()}")
    unfinished.write_text(json.dumps(described | {"places": rows}))
    unfinished.replace(file)


def install() -> None:
    global _notes
    log = _server_log()
    overlay = next((Path(entry) for entry in sys.path if Path(entry, "diffs").is_dir()), None)
    if not log or not overlay:
        return
    description = log.parent.parent / "reach" / f"{log.stem}.json"
    diffs = _diffs(overlay)
    if not description.exists():
        _describe(overlay, diffs, description)
    _notes = Notes(description.with_suffix(".txt"))
    paths = [row["path"] for row in json.loads(description.read_text())["places"]]
    for path in set(paths):
        module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        changed = places.changed_lines(diffs[path])
        loader = functools.partial(_ProbingLoader, changed=changed, first_index=paths.index(path))
        load_with(module, loader)
    after("triton.runtime.jit")(lambda jit: _watch_launches(jit.JITFunction))
    after("triton.runtime.interpreter")(lambda it: _watch_launches(it.InterpretedFunction))
    after("vllm.v1.worker.gpu_worker")(_watch_the_start)
