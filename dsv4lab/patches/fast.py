"""The workbench's own Triton kernels: where each goes into a vLLM, and the code that puts it there.

kernels.yaml lists them, and runtime/fast/ holds them. A tryout (tryouts.py) says which are on.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.patches import RUNTIME, Finding, Patch, Source, Unrecognised, naming, syntax
from dsv4lab.patches.tryouts import Tile, TilesBySize


class Kernel(TypedDict):
    """One entry of kernels.yaml, which explains the fields."""

    replaces: list[list[str]]
    sizes: list[int]
    tiles: list[Tile]


ID = "fast_kernels"
KERNELS: dict[str, Kernel] = files.data_beside(__file__, "kernels.yaml")
ONLY_FOR_TRYOUTS = ("cases", "trial")  # modules of runtime/fast/ that a server does not need
SWITCH = """
# dsv4lab's Triton kernel, at the sizes where it was right and faster on this GPU.
from vllm._dsv4lab import fast as _dsv4lab_fast

{target} = _dsv4lab_fast.instead({target}, {launcher!r}, {tiles!r})
"""
OFFER = Finding("optional", "For speed only. `dsv4lab fast-kernels` tries them on your GPU.")
# The kernels' row among the patches in `dsv4lab patch status`.
LISTED = Patch(
    ID,
    check=lambda source, context: OFFER,
    edit=None,
    symptom="Sparse attention, mHC, the indexer or the experts are slower than they could be.",
    applies="Any version, on the GPU and the software on which they were right and faster.",
    risk="Their sums round differently, so a greedy answer can change at a near tie.",
    evidence="Behaviour tested, in Triton's interpreter and on an H200. Compiles for gfx942 and "
    "gfx950. Passed the canary in emulation, on vLLM 0.20.1 and 0.26.0.",
    files=(),
    affects_answers=False,
)


class Hook(NamedTuple):
    """A function of vLLM's, and the launcher that can take its place."""

    file: str  # inside vllm/
    target: str
    launcher: str  # as module.function, inside runtime/fast/
    called_as: str = ""  # a call that some patch must make, if the file may be there without it

    @property
    def path(self) -> str:
        return f"vllm/{self.file}"


@dataclass
class Site:
    """A vLLM as it will run without the kernels: with the pack and every patch."""

    source: Source

    def hooks(self) -> dict[str, Hook]:
        """For each kernel that has a place here, the function that it would replace."""
        hooks = {name: self._first_hook(kernel) for name, kernel in KERNELS.items()}
        return {name: hook for name, hook in hooks.items() if hook}

    def _first_hook(self, kernel: Kernel) -> Hook | None:
        for fields in kernel["replaces"]:
            hook = Hook(*fields)
            with contextlib.suppress(Unrecognised):
                if self._fits(hook):
                    return hook
        return None

    def _fits(self, hook: Hook) -> bool:
        """Whether the function is there, with no parameter that the launcher lacks."""
        module, _, name = hook.launcher.partition(".")
        launcher = Source({"fast": RUNTIME / "fast"}).find(f"fast/{module}.py", name)
        ours = syntax.parameters(launcher)[1:]  # the first is the tile
        if hook.target.startswith("torch.ops."):  # compiled, so only its calls can be read
            calls = syntax.calls(self.source.tree(hook.path), hook.target.rpartition(".")[2])
            return {(len(call.args), len(call.keywords)) for call in calls} == {(len(ours), 0)}
        theirs = syntax.parameters(self.source.find(hook.path, hook.target))
        if theirs != ours[: len(theirs)]:
            return False
        edited = self.source.edited.values()
        return not hook.called_as or any(hook.called_as in text for text in edited)

    def code(self) -> str:
        """A name for all that a tryout compared: our kernels, and the files that they go into."""
        paths = [hook.path for hook in self.hooks().values()]
        hooked = [naming.checksum(path, self.source.text(path).encode()) for path in paths]
        return files.digest(KERNELS, naming.of_runtime(), hooked)

    def stack(self, machine: Json) -> Json:
        """All that a tryout depends on, given the GPU and the software. It holds only there."""
        return machine | {"code": self.code()}

    def switched_on(self, tiles: Mapping[str, TilesBySize]) -> dict[str, bytes]:
        """The overlay's files that switch these kernels on, each with its tiles."""
        texts: dict[str, str] = {}
        for name, hook in self.hooks().items():
            if name in tiles:
                before = texts.get(hook.path) or self.source.text(hook.path)
                switch = SWITCH.format(**hook._asdict(), tiles=tiles[name])
                texts[hook.path] = f"{before.rstrip()}\n\n{switch}"
        if not texts:
            return {}
        runtime = Source({})
        for file in (RUNTIME / "fast").glob("*.py"):
            if file.stem not in ONLY_FOR_TRYOUTS:
                runtime.add_runtime(f"fast/{file.stem}")
        return {path: text.encode() for path, text in (texts | runtime.edited).items()}
