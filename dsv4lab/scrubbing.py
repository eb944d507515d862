"""What is left out of anything that is meant to be published."""

import contextlib
import getpass
import re
from pathlib import Path
from typing import Any

from dsv4lab import privacy, workspace
from dsv4lab.runs import Run

HOMES = re.compile(r"(?<![\w.~-])/(?:(?:home|Users)/([\w.@-]+)|root(?![\w.-]))")
# Nobody is identified by these, and each is also an ordinary word.
COMMON_NAMES = {
    *("root", "admin", "user", "ubuntu", "jovyan", "runner", "test", "dev", "lab", "mini", "cpu")
}
GLUED_FRAME = "application/scrapbook.scrap.pandas+json"  # binary, so it cannot be scrubbed


class Scrubber:
    """Removes keys, home paths and the user's name, also from a run of another machine."""

    def __init__(self, run: Run | None = None) -> None:
        self.secrets = privacy.secrets()
        names = {Path.home().name}
        with contextlib.suppress(OSError, KeyError):
            names.add(getpass.getuser())
        for name in ("run.json", "env_report.json") if run else ():
            if run and (run.path / name).exists():
                names.update(HOMES.findall((run.path / name).read_text(encoding="utf-8")))
        # A name that is also part of what was run, such as vllm or deepseek, identifies nobody.
        ran = f"{run.profile.model.id} vllm transformers" if run else ""
        names -= set(re.split(r"[^a-z0-9]+", ran.lower()))
        named = "|".join(
            re.escape(n) for n in sorted(names - COMMON_NAMES, key=len, reverse=True) if len(n) > 2
        )
        self.names = re.compile(rf"(?<![A-Za-z0-9])(?:{named})(?![A-Za-z0-9])") if named else None
        places = {workspace.outputs(): "outputs", workspace.root(): ".", Path.home(): "~"}
        self.places = [
            (re.compile(rf"(?<![\w.~-]){re.escape(str(path))}(?![\w-])"), short)
            for path, short in places.items()
            if path.name
        ]

    def __call__(self, text: str) -> str:
        if "/" in text:
            for place, short in self.places:
                text = place.sub(short, text)
            text = HOMES.sub("~", text)
        return privacy.mask(self.names.sub("user", text) if self.names else text, self.secrets)

    def data(self, value: Any) -> Any:
        """Scrub JSON-like data. Only its text changes, so that its structure cannot be harmed."""
        if isinstance(value, dict):
            return {
                key: item if key in ("image/png", "template") else self.data(item)
                for key, item in value.items()
                if key != GLUED_FRAME
            }
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return self(value) if isinstance(value, str) else value
