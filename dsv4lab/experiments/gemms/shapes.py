"""The GEMM shapes that AITER has no tuned row for, ranked by the time that they take."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.experiments.gemms.stage import GemmSettings
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.profiling.stage import ProfilingSettings
from dsv4lab.patches import tables
from dsv4lab.patches.tables import Row, Shape
from dsv4lab.profile import Profile
from dsv4lab.profile.flags import speculation
from dsv4lab.server import weights
from dsv4lab.tools.diagnosis.unpacking import Unpacked

if TYPE_CHECKING:
    from dsv4lab.tools.traces import Trace

MISSED = re.compile(
    r"M:(\d{1,9}), N:(\d{1,9}), K:(\d{1,9})\b.{0,200}?not found tuned config in ([^\n,]{1,500})"
)
# An estimate only has to order the shapes, so these need only be of a card's rough size.
FLOPS, BYTES_A_SECOND = 3e14, 1.5e12


def in_logs(paths: Iterable[Path], named: Mapping[str, bool]) -> tuple[set[Shape], int]:
    """The shapes that logs report as missing, and the count of those that other tuners serve.

    `named` says of tables with a name of their own whether they are the preshuffled kind.
    """
    found: set[tuple[str, ...]] = set()
    for path in paths:
        try:
            with path.open("rb") as file:
                for block in itertools.chain.from_iterable(unpacked := Unpacked(file)):
                    found.update(MISSED.findall(block))
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
        if unpacked.problems and not found:
            raise BadInput(f"{path}: {unpacked.problems[0]}")
    shapes, others = set(), 0
    for *sizes, table in found:
        name = Path(table.strip()).name
        if name in named or re.search("a8w8.blockscale", name):
            shapes.add(Shape(named.get(name, "preshuffle" in name), *map(int, sizes)))
        else:
            others += 1
    return {shape for shape in shapes if all(shape[1:])}, others


def _decode_rows(profile: Profile) -> set[int]:
    """The M of a decode step, at each number of streams that the profile measures."""
    drafts = speculation(profile.engine.flags).get("num_speculative_tokens")
    streams = {
        *LoadSettings.of(profile).streams,
        GemmSettings.of(profile).streams,
        ProfilingSettings.of(profile).streams,
    }
    most = profile.engine.flags.get("max-num-seqs", max(streams))
    width = 1 + drafts if isinstance(drafts, int) else 1
    return {tables.widest_m(min(count, most) * width, 0) for count in streams}


def ranked(
    profile: Profile, logged: set[Shape], traces: list["Trace"], known: Mapping[bool, list[Row]]
) -> list[Json]:
    """A row for each shape to tune, with its time in one prefill and one of the load's answers.

    M is rounded as AITER does in the end, so one row serves many lines of a log.
    """
    rows = {kind: set(map(tables.shape_of, known[kind])) for kind in known}
    decoding, answer = _decode_rows(profile), LoadSettings.of(profile).output_tokens
    layers = (weights.known_config(profile.model) or {}).get("num_hidden_layers", 1)
    serves: dict[Shape, int] = defaultdict(int)
    traced: dict[Shape, float] = defaultdict(float)
    for shape in logged.union(*(trace.shape_ms for trace in traces)):
        if not tables.covers(rows[shape.preshuffled], *shape[1:]):
            serves[row := shape._replace(m=tables.widest_m(shape.m, shape.n))] += 1
            for trace in traces:
                times = answer / trace.steps if row.m in decoding and trace.steps else 1
                traced[row] += times * trace.shape_ms.get(shape, 0)
    found = []
    for shape, count in serves.items():
        _, m, n, k = shape
        call_ms = 1e3 * (2 * m * n * k / FLOPS + n * k / BYTES_A_SECOND)
        ms = traced[shape] or call_ms * layers * (answer if m in decoding else 1)
        basis = "trace" if traced[shape] else "estimate"
        found.append(shape._asdict() | {"ms": ms, "basis": basis, "serves": count})
    return sorted(found, key=lambda row: (-row["ms"], *(row[name] for name in Shape._fields)))
