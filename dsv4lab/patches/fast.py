"""Where the Triton kernels go into a vLLM, and the stored trials that say which of them are on."""

import ast
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from dsv4lab import workspace
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.patches import RUNTIME, Install, Source, Unrecognised
from dsv4lab.patches.catalogue import calls, nodes

ID = "fast_kernels"
KERNELS: dict[str, Json] = files.data_beside(__file__, "kernels.yaml")
FOR_TRIALS = ("cases", "trial")  # modules that a server does not need
SWITCH = """
# dsv4lab's Triton kernel, at the sizes where it was right and faster on this GPU.
from vllm._dsv4lab import fast as _dsv4lab_fast

{target} = _dsv4lab_fast.instead({target}, {launcher!r}, {tiles!r})
"""


class Hook(NamedTuple):
    """A function of vLLM's, and the launcher that can take its place."""

    file: str  # inside vllm/
    target: str
    launcher: str
    called_as: str = ""  # where a fallback's module can be there for the sake of another function

    @property
    def path(self) -> str:
        return f"vllm/{self.file}"


class Row(pydantic.BaseModel):
    """What became of one kernel at one size. docs/kernels.md explains each status."""

    kernel: str
    tokens: pydantic.PositiveInt
    status: Literal["on", "slower", "wrong", "crashed", "unlike", "failed"]
    current_ms: float | None = None
    ms: float | None = None
    error: float | None = None  # also None for NaN, or for whole numbers that differ
    tile: dict[str, int] | None = None
    reason: str | None = None


class Trial(pydantic.BaseModel):
    """The kernels' results on one GPU and its software. Its file is named after it."""

    stack: Json
    created: str
    rows: list[Row]
    canary: bool | None = None  # whether it passed with the kernels on
    canary_said: list[Json] = []  # why it failed, or else what it did not cover

    def tried(self) -> set[tuple[str, int]]:
        return {(row.kernel, row.tokens) for row in self.rows}

    @property
    def name(self) -> str:
        return f"{files.digest(self.stack)[:6]}-{files.digest(self.created)[:6]}"

    def tiles(self) -> dict[str, dict[int, dict[str, int] | None]]:
        """The tile for each size, of the kernels that are on at any. One wrong size is too many."""
        on = {row.kernel for row in self.rows if row.status == "on"}
        on -= {row.kernel for row in self.rows if row.status in ("wrong", "crashed", "unlike")}
        return {
            name: {
                r.tokens: r.tile if r.status == "on" else None
                for r in self.rows
                if r.kernel == name
            }
            for name in KERNELS
            if name in on
        }

    def save(self) -> None:
        files.write_json(folder() / f"{self.name}.json", self.model_dump(mode="json"))


def folder() -> Path:
    return workspace.outputs() / "kernels"


def read(name: str) -> Trial | None:
    if not (path := folder() / f"{name}.json").is_file():
        return None
    return files.read_as(Trial.model_validate, path, "is not a trial of the kernels, so delete it")


def latest(stack: Json) -> Trial | None:
    """The newest trial on this GPU and software."""
    found = [read(path.stem) for path in folder().glob(f"{files.digest(stack)[:6]}-*.json")]
    return max(filter(None, found), key=lambda trial: trial.created, default=None)


def _parameters(function: ast.AST) -> list[str]:
    return [argument.arg for argument in nodes(nodes(function, ast.arguments)[0], ast.arg)]


@dataclass
class Site:
    """A vLLM as it will run, with every other patch, the pack and the user's own changes."""

    install: Install
    patched: Mapping[str, bytes]

    def __post_init__(self) -> None:
        self.source = Source(self.install.roots)
        code = {path: data for path, data in self.patched.items() if path.endswith(".py")}
        self.source.edited = {path: data.decode("utf-8-sig") for path, data in code.items()}

    def _takes(self, hook: Hook) -> bool:
        """Whether the function is there, with no parameter that the launcher lacks."""
        module, _, name = hook.launcher.partition(".")
        launcher = Source({"fast": RUNTIME / "fast"}).find(f"fast/{module}.py", name)
        ours = _parameters(launcher)[1:]
        if hook.target.startswith("torch.ops."):  # compiled, so only its calls can be read
            used = calls(self.source.tree(hook.path), hook.target.rpartition(".")[2])
            return {(len(call.args), len(call.keywords)) for call in used} == {(len(ours), 0)}
        theirs = _parameters(self.source.find(hook.path, hook.target))
        is_called = any(hook.called_as in text for text in ("", *self.source.edited.values()))
        return is_called and theirs == ours[: len(theirs)]

    def hooks(self) -> dict[str, Hook]:
        """For each kernel that has a place here, the function that it would replace."""
        found: dict[str, Hook] = {}
        for name, kernel in KERNELS.items():
            for hook in (Hook(*each) for each in kernel["replaces"]):
                with contextlib.suppress(Unrecognised):
                    if name not in found and self._takes(hook):
                        found[name] = hook
        return found

    def code(self) -> str:
        """A name for all that a trial compared: our kernels, and the files that they go into."""
        ours = [path.read_text(encoding="utf-8") for path in sorted(RUNTIME.rglob("*.py"))]
        theirs = [self.source.text(hook.path) for hook in self.hooks().values()]
        return files.digest(KERNELS, ours, theirs)

    def switched(self, trial: Trial) -> dict[str, bytes]:
        """The files that switch a trial's kernels on."""
        texts: dict[str, str] = {}
        tiles = trial.tiles()
        for name, hook in self.hooks().items():
            if name in tiles:
                before = texts.get(hook.path) or self.source.text(hook.path)
                switch = SWITCH.format(**hook._asdict(), tiles=tiles[name])
                texts[hook.path] = f"{before.rstrip()}\n\n{switch}"
        if not texts:
            return {}
        runtime, modules = Source({}), (path.stem for path in (RUNTIME / "fast").glob("*.py"))
        runtime.add_runtime(*(f"fast/{module}" for module in modules if module not in FOR_TRIALS))
        return {path: text.encode() for path, text in (texts | runtime.edited).items()}
