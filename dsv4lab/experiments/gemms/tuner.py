"""AITER's own tuner and tables: where they are, and how the tuner is run."""

import contextlib
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dsv4lab import workspace
from dsv4lab.base import children, files
from dsv4lab.base.progress import Progress
from dsv4lab.conclusion import seconds_label
from dsv4lab.errors import Failed
from dsv4lab.experiments.gemms.clock import Clock
from dsv4lab.experiments.gemms.watching import Keep, TunerCall
from dsv4lab.model import GemmShape
from dsv4lab.patches import tables
from dsv4lab.server import build_locks
from dsv4lab.tools.diagnosis import logs

SCRIPT = "csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py"
# Until AITER 0.1.10 the preshuffled kind has a script of its own.
OLD_SCRIPT = "csrc/ck_gemm_a8w8_blockscale_bpreshuffle/gemm_a8w8_blockscale_bpreshuffle_tune.py"
READABLE_LOG = {"PYTHONUNBUFFERED": "1", "AITER_LOG_LEVEL": "INFO"}  # its progress is read there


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
            configs = self.package / "configs"
            name = tables.NAMES[preshuffled]
            paths = [configs / f"{name}.csv", *sorted(configs.glob(f"model_configs/*{name}*.csv"))]
        return [path for path in paths if path.is_file()]

    def script(self, preshuffled: bool) -> Path:
        """The tuner of this kind of GEMM."""
        beside = self.package.parent
        homes = [Path(self.env.get("AITER_META_DIR") or beside / "aiter_meta"), beside]
        home = next((each for each in homes if (each / SCRIPT).is_file()), None)
        if not home:
            cure = "Name the folder that holds csrc/ in engine.env.AITER_META_DIR."
            raise Failed(f"AITER's tuner, {SCRIPT}, is not beside {self.package}. {cure}")
        if preshuffled and '"--preshuffle"' not in _source(home / SCRIPT):
            return home / OLD_SCRIPT
        return home / SCRIPT

    def command(self, preshuffled: bool, err_ratio: float, watchdog_s: int) -> list[str]:
        """The call that tunes shapes in order, on one GPU, and writes its table after each."""
        script = self.script(preshuffled)
        source = _source(script)
        argv = [self.python, str(script), "--errRatio", str(err_ratio), "--mp", "1", "--batch", "1"]
        argv += ["--timeout", str(watchdog_s)]
        if preshuffled and '"--preshuffle"' in source:
            argv.append("--preshuffle")
        if '"--libtype"' in source:
            # `both` is CK and CK-tile. From 0.1.13, `all` adds the assembly kernels, which only the
            # preshuffled product can call. Before that, `all` mixed the two kinds of GEMM.
            has_assembly = preshuffled and '"asm"' in source
            argv += ["--libtype", "all" if has_assembly else "both"]
        return argv

    def _builds(self) -> Path:
        """Where the tuner builds: in the cache, and not in the installed package."""
        name = files.digest(self.package, self.package.stat().st_mtime)
        return workspace.cache() / "aiter" / name

    def tune(
        self, shapes: list[GemmShape], err_ratio: float, clock: Clock, log: Path, keep: Keep
    ) -> list[GemmShape]:
        """Tune shapes of one kind until the time is up. Returns those that timed out.

        `keep` gets each shape that ended, with its row, or with None if it has no kernel.
        """
        argv = self.command(shapes[0].preshuffled, err_ratio, clock.watchdog_s)
        log.parent.mkdir(parents=True, exist_ok=True)
        left = list(shapes)
        timed_out = []
        while left and not clock.out_of_time:
            with tempfile.TemporaryDirectory() as scratch:
                asked = Path(scratch, "untuned.csv")
                table = Path(scratch, "tuned.csv")
                files.write(asked, "M,N,K\n" + "".join(f"{m},{n},{k}\n" for _, m, n, k in left))
                call = TunerCall(left, table, clock, keep)
                status = self._run([*argv, "-i", str(asked), "-o", str(table)], scratch, log, call)
            if status is not None:
                _settle_after_exit(call, status, log)
                break
            if clock.at_first_shape and call.is_building:
                raise _endless_build(clock, log)
            call.keep_without_rows(call.num_ended)
            left = left[call.num_kept :]
            if left and clock.shape_timed_out:
                timed_out.append(left.pop(0))
                clock.next_shape()
        return timed_out

    def _run(self, argv: list[str], cwd: str, log: Path, call: TunerCall) -> int | None:
        """Run the tuner once. Returns its exit status, or None if the clock stopped it."""
        build_locks.clear(self._builds())
        env = {"AITER_JIT_DIR": str(self._builds()), **self.env, **READABLE_LOG}
        try:
            with Progress("tuning", note=lambda: _how_far(call)):
                return children.run_logged(
                    argv,
                    log,
                    env=env,
                    cwd=cwd,
                    on_line=call.read_line,
                    should_stop=call.should_stop,
                )
        finally:
            with contextlib.suppress(OSError):
                call.catch_up()


def _source(script: Path) -> str:
    """A tuner's source shows which options its release has. Its --help would load torch."""
    return files.as_text(script.read_bytes())


def _how_far(call: TunerCall) -> str:
    clock = call.clock
    if clock.at_first_shape:
        return f"the build and the first shape, within {seconds_label(clock.build_timeout_s)}"
    return f"{call.num_kept} of {len(call.shapes)} shapes, within {seconds_label(clock.budget_s)}"


def _last_words(log: Path) -> str:
    return "\n".join([*logs.excerpt(log, 6), f"The whole log: {log}"])


def _settle_after_exit(call: TunerCall, status: int, log: Path) -> None:
    """A tuner that went through every shape found no kernel for those that have no row."""
    num_shapes = len(call.shapes)
    if call.num_kept < num_shapes and not call.is_finished:
        what = f"AITER's tuner ended with status {status}. Its finished shapes are stored."
        raise Failed(f"{what}\n{_last_words(log)}")
    call.keep_without_rows(num_shapes)


def _endless_build(clock: Clock, log: Path) -> Failed:
    what = f"AITER's tuner did not finish its build within {clock.build_timeout_s:g} s."
    cure = (
        "If it was compiling, raise gemms.build_timeout_s. If it was waiting for a baton that no "
        "build holds, delete the file that the log names."
    )
    return Failed(f"{what} {cure}\n{_last_words(log)}")
