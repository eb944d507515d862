"""AITER's own tuner and tables: where they are, how it is called, and its rows as they come."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from dsv4lab import files, processes, workspace
from dsv4lab.conclusion import seconds_label
from dsv4lab.errors import Failed
from dsv4lab.patches import tables
from dsv4lab.patches.tables import Row, Shape
from dsv4lab.server import logs

SCRIPT = "csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py"
# Until AITER 0.1.10 the preshuffled kind has a script of its own.
OLD_SCRIPT = "csrc/ck_gemm_a8w8_blockscale_bpreshuffle/gemm_a8w8_blockscale_bpreshuffle_tune.py"
FINISHED = "Tuning Finished"


@dataclass(frozen=True)
class Aiter:
    """An installed AITER, and the engine that it belongs to."""

    package: Path
    python: str
    env: Mapping[str, str]

    def own_tables(self, preshuffled: bool) -> list[Path]:
        """The tables that it reads: those that its variable names, or else those that it ships."""
        if named := self.env.get(tables.VARIABLES[preshuffled]):
            paths = list(map(Path, named.split(":")))
        else:
            configs, name = self.package / "configs", tables.NAMES[preshuffled]
            paths = [configs / f"{name}.csv", *sorted(configs.glob(f"model_configs/*{name}*.csv"))]
        return [path for path in paths if path.is_file()]

    def command(self, preshuffled: bool, shapes: Path, out: Path, err_ratio: float) -> list[str]:
        """The call that tunes these shapes in order, on one GPU, and writes after each."""
        beside = self.package.parent
        homes = [Path(self.env.get("AITER_META_DIR") or beside / "aiter_meta"), beside]
        if not (home := next((each for each in homes if (each / SCRIPT).is_file()), None)):
            cure = "Name the folder that holds csrc/ in engine.env.AITER_META_DIR."
            raise Failed(f"AITER's tuner, {SCRIPT}, is not beside {self.package}. {cure}")
        script, kind = home / SCRIPT, ["--preshuffle"] if preshuffled else []
        if preshuffled and '"--preshuffle"' not in script.read_text(encoding="utf-8"):
            script, kind = home / OLD_SCRIPT, []
        if '"--libtype"' in script.read_text(encoding="utf-8"):
            kind += ["--libtype", "both"]
        options = ["--errRatio", str(err_ratio), "--mp", "1", "--batch", "1"]
        return [self.python, str(script), "-i", str(shapes), "-o", str(out), *kind, *options]

    def _builds(self) -> Path:
        """Where the tuner builds: in the cache, and not in the installed package."""
        name = files.digest(self.package, self.package.stat().st_mtime)
        folder = workspace.cache() / "aiter" / name
        # A build that was stopped leaves its locks, which an older AITER would wait for.
        for lock in (*folder.glob("build/lock_*"), *folder.glob("build/*/build/lock")):
            lock.unlink(missing_ok=True)
        return folder

    def tune(
        self,
        shapes: list[Shape],
        err_ratio: float,
        budget_s: float,
        log: Path,
        keep: Callable[[Shape, Row | None], object],
    ) -> None:
        """Tune shapes of one kind until the time is up. `keep` gets each, with its row or None."""
        began, left = time.monotonic(), list(shapes)
        env = {"AITER_JIT_DIR": str(self._builds()), **self.env, "PYTHONUNBUFFERED": "1"}
        log.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch, log.open("wb") as output:
            asked, out = Path(scratch, "untuned.csv"), Path(scratch, "tuned.csv")
            files.write(asked, "M,N,K\n" + "".join(f"{m},{n},{k}\n" for _, m, n, k in shapes))
            argv = self.command(shapes[0].preshuffled, asked, out, err_ratio)

            def collect() -> None:
                """It works in order, so a shape that it passed over has no kernel."""
                text = out.read_text(encoding="utf-8") if out.exists() else ""
                whole = filter(tables.is_whole, tables.parse(text.rpartition("\n")[0], str(out)))
                rows = {tables.shape_of(row): row for row in whole}
                while left and any(shape[1:] in rows for shape in left):
                    keep(left[0], rows.get(left[0][1:]))
                    left.pop(0)

            def note() -> str:
                done = f"{len(shapes) - len(left)} of {len(shapes)} shapes"
                return f"{done}, within {seconds_label(budget_s)}"

            options: files.Json = {"env": env, "cwd": scratch, "stdout": output, "stderr": output}
            try:
                with processes.tied(argv, **options) as process, processes.ticking("tuning", note):
                    while process.poll() is None and time.monotonic() - began < budget_s:
                        time.sleep(0.2)
                        collect()
                    status = process.poll()
            finally:
                with contextlib.suppress(OSError):
                    collect()
        if status is not None and left:
            if FINISHED not in log.read_text(errors="replace"):
                last = "\n".join(logs.excerpt(log, 6))
                what = f"AITER's tuner ended with status {status}. Its finished shapes are stored."
                raise Failed(f"{what}\n{last}\nThe whole log: {log}")
            for shape in left:
                keep(shape, None)
