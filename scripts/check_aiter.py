"""Runs our call of AITER's tuner on AITER's own code, and reads its real tables. It needs no GPU.

    .venv/bin/python scripts/check_aiter.py CHECKOUT...

The tuner's parser, its order of work and its writing of the table are real. torch and the kernels
are stand-ins, and the timing of a shape is made up.
"""

from __future__ import annotations

import ast
import os
import sys
import tempfile
from pathlib import Path

from dsv4lab.errors import BadInput
from dsv4lab.experiments.gemms import clock, shapes
from dsv4lab.experiments.gemms.tuner import Aiter
from dsv4lab.model import GemmShape
from dsv4lab.patches import tables

STAND_INS = r"""
import importlib.machinery, importlib.util, logging, os, re, runpy, sys, time
from unittest.mock import MagicMock

class Finder:
    def find_spec(self, name, *_):
        if re.match(r"(torch|einops|aiter)\b|(ck|opus)_gemm|gemm_\w+_(common|instance)", name):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
    def create_module(self, spec):
        module = MagicMock(__spec__=spec, __path__=[], BLOCK_PER_CU_MAX=4)
        module.get_gfx_runtime = module.get_gfx = lambda: "gfx942"
        return module
    def exec_module(self, module):
        pass

sys.meta_path.insert(0, Finder())
import aiter, torch
logging.basicConfig(level="INFO")
aiter.logger = logging.getLogger("aiter")
torch.cuda.get_device_properties.return_value.multi_processor_count = 304
path = os.path.join(os.environ["PACKAGE"], "utility", "base_tuner.py")
spec = importlib.util.spec_from_file_location("aiter.utility.base_tuner", path)
base = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(base)
real_run = base.TunerCommon.run

def run(self, args, *rest):
    def tune(batch, done, args):
        results = []
        for keys in batch[self.keys].itertuples(index=False, name=None):
            if keys[-2] == 19:  # it hangs, until AITER's watchdog gives it up
                time.sleep(args.timeout)
                continue
            info = (keys, 1, 0, "kernel", *([args.libtype] if "libtype" in args else ()))
            info += (args.preshuffle,) if "preshuffle" in args else ()
            results.append((info, -1 if keys[-2] == 13 else 9.5, 0.0))
        return results
    self.tune, self.getKernelName = tune, lambda *_, **__: "kernel"
    return real_run(self, args, *rest)

base.TunerCommon.run = run
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def tuned(checkout: Path, scratch: Path) -> tuple[int, str]:
    """Tune five shapes of each kind, of which two have no kernel and one hangs.

    Returns the count of rows that came, and the libtype that each kind was tuned with.
    """
    (scratch / "stand_ins.py").write_text(STAND_INS)
    python = scratch / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{scratch}/stand_ins.py" "$@"\n')
    python.chmod(0o755)
    aiter = Aiter(checkout / "aiter", str(python), {**os.environ, "PACKAGE": f"{checkout}/aiter"})
    clock.SHAPE_TIMEOUT_S = 6  # which also covers the tuner's start after a shape has hung
    found: dict[GemmShape, tables.Row | None] = {}
    for kind in tables.NAMES:
        sizes = (64, 512), (2, 13), (1, 19), (1, 256), (1, 13)
        asked = [GemmShape(kind, m, n, 128) for m, n in sizes]
        hung = asked[2]
        limits = clock.Clock(budget_s=300, build_timeout_s=300)
        assert aiter.tune(asked, 0.05, limits, scratch / "log", found.__setitem__) == [hung]
        has_row = [bool(found[shape]) for shape in asked if shape in found]
        assert has_row == [True, False, True, False], found
    rows = [row for row in found.values() if row]
    assert all(float(row["us"]) == 9.5 and float(row["errRatio"]) == 0 for row in rows), rows
    tables.check(rows, "Its table", "gfx942", 304)
    libtypes = [row.get("libtype", "none") for row in (rows[0], rows[-1])]
    return len(rows), ", ".join(libtypes)


def shipped(checkout: Path) -> tuple[int, int]:
    """Read each table as one of a user's. Returns the count of tables, and of their rows."""
    aiter, count, rows = Aiter(checkout / "aiter", "", {}), 0, 0
    for kind, variable in tables.VARIABLES.items():
        for path in aiter.own_tables(kind):
            if not (found := tables.parse(path.read_text(), path.name)):
                continue
            assert [*tables.read([str(path)], None, None).variables] == [variable], path
            try:
                tables.read([str(path)], "gfx942", 7)
            except BadInput:
                count, rows = count + 1, rows + len(found)
            else:
                raise AssertionError(f"{path} passed for a GPU that it has no row for")
    return count, rows


def logged(checkout: Path, scratch: Path) -> bool:
    """Whether its line for a missing row is read."""
    tree = ast.parse((checkout / "aiter/ops/gemm_op_a8w8.py").read_text())
    texts = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr))
    template = next(text for text in texts if "not found tuned" in text and "q_dtype" not in text)
    line = template[2:-1].format(M=3, N=5, K=7, tuned_file=f"/x/{tables.NAMES[True]}.csv")
    (scratch / "line").write_text(line)
    return shapes.in_logs([scratch / "line"], {}) == ({GemmShape(True, 3, 5, 7)}, 0)


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    print("| AITER | Rows tuned | Libtypes | Tables read | Their rows | Log line read |")
    print("|---|---|---|---|---|---|")
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            place, work = Path(name).resolve(), Path(folder)
            cells = (place.name, *tuned(place, work), *shipped(place), logged(place, work))
            print("|", " | ".join(map(str, cells)), "|", flush=True)
