"""AITER's tables of tuned GEMM kernels: reading and checking one, and finding a shape in it."""

import csv
import io
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dsv4lab.base import files
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.frames import columns

Row = dict[str, str]
MAX_BYTES = 16 << 20
NEEDED = ("cu_num", "M", "N", "K", "kernelName")
# By whether the weights are preshuffled: AITER's name for the table, and the variable that sets it.
NAMES = {False: "a8w8_blockscale_tuned_gemm", True: "a8w8_blockscale_bpreshuffle_tuned_gemm"}
VARIABLES = {
    False: "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE",
    True: "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
}
# What AITER has built from an earlier table. Left out of an overlay, it is built again there.
BUILT = r"aiter/jit/(build/)?module_gemm_a8w8_blockscale(_bpreshuffle)?(_cktile)?(\.so$|/)"


class Shape(NamedTuple):
    """One of AITER's block-scaled FP8 products: M rows, times a weight of N by K."""

    preshuffled: bool
    m: int
    n: int
    k: int


@dataclass
class Tables:
    """The tables that a profile names."""

    files: dict[str, bytes] = field(default_factory=dict)  # by path in the overlay
    variables: dict[str, str] = field(default_factory=dict)  # each names one of those paths
    warnings: list[Sentence] = field(default_factory=list)


def parse(text: str, what: str) -> list[Row]:
    """A table's rows. `what` names it in an error."""
    try:
        lines = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text))]
    except csv.Error as error:
        raise BadInput(f"{what} cannot be read: {error}.") from None
    head, *body = [line for line in lines if any(line)] or [[]]
    return [{name: cell for name, cell in zip(head, row, strict=False) if name} for row in body]


def as_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns(rows), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def for_gpu(rows: Iterable[Row], gpu: str | None, units: int | None) -> list[Row]:
    """The rows that AITER would look at on this GPU. What is not known excludes none."""
    rows = [row for row in rows if not gpu or row.get("gfx", gpu) == gpu]
    return [row for row in rows if not units or row.get("cu_num") == str(units)]


def check(rows: list[Row], what: str, gpu: str | None, units: int | None) -> list[Sentence]:
    """Refuse a table that has no row for this GPU. Returns a warning if that cannot be told."""
    if not rows:
        raise BadInput(f"{what} has no rows.")
    if not any(row.get("cu_num") for row in rows):
        raise BadInput(f"{what} has no cu_num column, with commas between the columns.")
    if not (alike := for_gpu(rows, gpu, None)):
        cards = ", ".join(sorted({row["gfx"] for row in rows}))
        raise BadInput(f"{what} is for {cards}, not {gpu}.")
    tuned = ", ".join(sorted({row.get("cu_num", "") for row in alike} - {""}))
    if not for_gpu(alike, gpu, units):
        raise BadInput(f"{what} is tuned for {tuned} compute units, and this GPU has {units}.")
    return (
        []
        if units
        else [
            say(
                "The GEMM tables are for {units} compute units, and this GPU's count is not known.",
                units=tuned,
            )
        ]
    )


def shape_of(row: Row) -> tuple[int, ...]:
    return tuple(int(row[name]) for name in "MNK")


def is_whole(row: Row) -> bool:
    return all(map(row.get, NEEDED)) and all(row[name].isdecimal() for name in NEEDED[:4])


def read(paths: Iterable[str], gpu: str | None, units: int | None) -> Tables:
    """Check the user's tables, and join those of a kind. A later row for a shape wins."""
    found, kinds = Tables(), dict[bool, dict[tuple[str, ...], Row]]()
    for path in map(Path, paths):
        rows = parse(files.read_text(path, MAX_BYTES), what := f"The table {path}")
        broken = [number for number, row in enumerate(rows, 1) if not is_whole(row)]
        if broken and any("cu_num" in row for row in rows):
            needs = f"whole numbers and a name: {', '.join(NEEDED)}"
            raise BadInput(f"{what}, row {broken[0]}, needs {needs}.")
        found.warnings += check(rows, what, gpu, units)
        names = " ".join([path.name, *(row["kernelName"] for row in rows)]).lower()
        if "a4w4" in names or "fmoe" in names or "q_dtype_w" in rows[0] or "dtype" in rows[0]:
            raise BadInput(f"{what} is not for the block-scaled FP8 GEMM. Name it in engine.env.")
        joined = kinds.setdefault("preshuffle" in names, {})
        joined |= {(r.get("gfx", ""), *(r[name] for name in NEEDED[:4])): r for r in rows}
    for preshuffled, joined in kinds.items():
        if len({frozenset(row) & {"gfx", "libtype"} for row in joined.values()}) > 1:
            raise BadInput("patches.gemm_tables come from releases of AITER with other columns.")
        place = f"tuning/{NAMES[preshuffled]}.csv"
        found.files[place] = as_csv(list(joined.values())).encode()
        found.variables[VARIABLES[preshuffled]] = place
    return found


def widest_m(m: int, n: int) -> int:
    """The last M that AITER tries for a product. A row with it serves every M that rounds to it."""
    return 8192 if m > 8192 and n > 4096 else 1 << (m - 1).bit_length()


def covers(shapes: Container[tuple[int, ...]], m: int, n: int, k: int) -> bool:
    """Whether AITER finds a row. It tries M, then M padded a little, and then `widest_m`."""
    step = 16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 4096 else 128
    return any((tried, n, k) in shapes for tried in (m, m + -m % step, widest_m(m, n)))
