"""The GEMM shapes that AITER has no tuned row for, ranked by the time that they take."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict

from dsv4lab.errors import BadInput
from dsv4lab.experiments.gemms.stage import GemmSettings
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.model import GemmShape
from dsv4lab.patches import tables
from dsv4lab.patches.tables import Row
from dsv4lab.profile import Profile, value
from dsv4lab.profile.flags import speculation
from dsv4lab.server import weights
from dsv4lab.tools.diagnosis.unpacking import Unpacked

if TYPE_CHECKING:
    from dsv4lab.tools.traces import Trace

MISSED = re.compile(
    r"M:(\d{1,9}), N:(\d{1,9}), K:(\d{1,9})\b.{0,200}?not found tuned config in ([^\n,]{1,500})"
)
# An estimate only has to order the shapes, so these need only be of a card's rough size.
FLOPS = 3e14
BYTES_A_SECOND = 1.5e12


class MissingShape(TypedDict):
    """A shape to tune. Its M is rounded as AITER does, so its row serves many shapes of a log."""

    preshuffled: bool
    m: int
    n: int
    k: int
    ms: float  # in one prefill and one of the load's answers
    basis: Literal["trace", "estimate"]  # of that time
    serves: int


def in_logs(paths: Iterable[Path], named: Mapping[str, bool]) -> tuple[set[GemmShape], int]:
    """The shapes that logs report as missing, and the count of those that other tuners serve.

    `named` says of tables with a name of their own whether they are the preshuffled kind.
    """
    misses: set[tuple[str, ...]] = set()
    for path in paths:
        try:
            with path.open("rb") as file:
                unpacked = Unpacked(file)
                for block in itertools.chain.from_iterable(unpacked):
                    misses.update(MISSED.findall(block))
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
        if unpacked.problems and not misses:
            raise BadInput(f"{path}: {unpacked.problems[0]}")
    shapes = set()
    num_others = 0
    for *sizes, table in misses:
        name = Path(table.strip()).name
        if name in named or re.search("a8w8.blockscale", name):  # AITER names a table by its kind
            shapes.add(GemmShape(named.get(name, "preshuffle" in name), *map(int, sizes)))
        else:
            num_others += 1
    return {shape for shape in shapes if shape.m and shape.n and shape.k}, num_others


def ranked(
    profile: Profile, logged: set[GemmShape], traces: list["Trace"], known: Mapping[bool, list[Row]]
) -> list[MissingShape]:
    """The shapes that the `known` rows do not serve, the costliest first."""
    has_a_row = {kind: set(map(tables.shape_of, rows)) for kind, rows in known.items()}
    decoding = _decode_sizes(profile)
    num_steps = LoadSettings.of(profile).output_tokens  # of decoding, in one answer
    num_layers = (weights.known_config(profile.model) or {}).get("num_hidden_layers", 1)

    serves: dict[GemmShape, int] = defaultdict(int)
    traced_ms: dict[GemmShape, float] = defaultdict(float)
    for shape in logged.union(*(trace.shape_ms for trace in traces)):
        if tables.covers(has_a_row[shape.preshuffled], shape.m, shape.n, shape.k):
            continue
        rounded = shape._replace(m=tables.widest_m(shape.m, shape.n))
        serves[rounded] += 1
        for trace in traces:
            scale = num_steps / trace.steps if rounded.m in decoding and trace.steps else 1
            traced_ms[rounded] += scale * trace.shape_ms.get(shape, 0)

    missing = []
    for shape in sorted(serves):
        num_calls = num_layers * (num_steps if shape.m in decoding else 1)
        missing.append(
            MissingShape(
                preshuffled=shape.preshuffled,
                m=shape.m,
                n=shape.n,
                k=shape.k,
                ms=traced_ms[shape] or _estimated_ms(shape) * num_calls,
                basis="trace" if traced_ms[shape] else "estimate",
                serves=serves[shape],
            )
        )
    return sorted(missing, key=lambda shape: -shape["ms"])


def _estimated_ms(shape: GemmShape) -> float:
    """One call's time: its arithmetic, and the reading of its weights."""
    return 1e3 * (2 * shape.m * shape.n * shape.k / FLOPS + shape.n * shape.k / BYTES_A_SECOND)


def _decode_sizes(profile: Profile) -> set[int]:
    """The M of a decode step, at each number of streams that the profile measures."""
    streams = {*LoadSettings.of(profile).streams, GemmSettings.of(profile).streams}
    if profiled := value(profile, "profiling.streams"):  # where the profiling is installed
        streams.add(profiled)
    most = profile.engine.flags.get("max-num-seqs", max(streams))
    drafts = speculation(profile.engine.flags).get("num_speculative_tokens")
    width = 1 + drafts if isinstance(drafts, int) else 1
    return {tables.widest_m(min(count, most) * width, 0) for count in streams}
