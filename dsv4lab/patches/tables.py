"""AITER's tables of tuned GEMM kernels: reading and checking one, and finding a shape in it."""

import csv
import io
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput

Row = dict[str, str]
MAX_BYTES = 16 << 20
NUMBERS = ("cu_num", "M", "N", "K")
NEEDED = (*NUMBERS, "kernelName")
# By whether the weights are preshuffled: AITER's name for the table, and the variable that sets it.
NAMES = {False: "a8w8_blockscale_tuned_gemm", True: "a8w8_blockscale_bpreshuffle_tuned_gemm"}
VARIABLES = {
    False: "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE",
    True: "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
}
# What AITER has built from an earlier table. Left out of an overlay, it is built again there.
BUILT = r"aiter/jit/(build/)?module_gemm_a8w8_blockscale(_bpreshuffle)?(_cktile)?(\.so$|/)"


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
    lines = [line for line in lines if any(line)]
    if not lines:
        return []
    head, *body = lines
    return [{name: cell for name, cell in zip(head, row, strict=False) if name} for row in body]


def as_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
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
    alike = for_gpu(rows, gpu, None)
    if not alike:
        cards = ", ".join(sorted({row["gfx"] for row in rows}))
        raise BadInput(f"{what} is for {cards}, not {gpu}.")
    tuned = ", ".join(sorted({row.get("cu_num", "") for row in alike} - {""}))
    if not for_gpu(alike, gpu, units):
        raise BadInput(f"{what} is tuned for {tuned} compute units, and this GPU has {units}.")
    if units:
        return []
    return [
        say(
            "The GEMM tables are for {units} compute units, and this GPU's count is not known.",
            units=tuned,
        )
    ]


def shape_of(row: Row) -> tuple[int, ...]:
    return tuple(int(row[name]) for name in "MNK")


def is_whole(row: Row) -> bool:
    return all(map(row.get, NEEDED)) and all(row[name].isdecimal() for name in NUMBERS)


def read(paths: Iterable[str], gpu: str | None, units: int | None) -> Tables:
    """Check the user's tables, and join those of a kind. A later row for a shape wins."""
    tables = Tables()
    rows_by_kind: dict[bool, dict[tuple[str, ...], Row]] = {}
    for path in map(Path, paths):
        label = f"The table {path}"
        rows = parse(files.read_text(path, MAX_BYTES), label)
        _require_whole_rows(rows, label)
        tables.warnings += check(rows, label, gpu, units)
        joined = rows_by_kind.setdefault(_is_preshuffled(path, rows, label), {})
        for row in rows:
            joined[row.get("gfx", ""), *(row[name] for name in NUMBERS)] = row
    for preshuffled, joined in rows_by_kind.items():
        layouts = {frozenset(row) & {"gfx", "libtype"} for row in joined.values()}
        if len(layouts) > 1:
            raise BadInput("patches.gemm_tables come from releases of AITER with other columns.")
        place = f"tuning/{NAMES[preshuffled]}.csv"
        tables.files[place] = as_csv(list(joined.values())).encode()
        tables.variables[VARIABLES[preshuffled]] = place
    return tables


def _require_whole_rows(rows: list[Row], label: str) -> None:
    if not any("cu_num" in row for row in rows):  # `check` has a better message for that
        return
    for number, row in enumerate(rows, 1):
        if not is_whole(row):
            needs = f"whole numbers and a name: {', '.join(NEEDED)}"
            raise BadInput(f"{label}, row {number}, needs {needs}.")


def _is_preshuffled(path: Path, rows: list[Row], label: str) -> bool:
    """Which of the two kinds a table is. AITER says so only in the names of files and kernels."""
    names = " ".join([path.name, *(row["kernelName"] for row in rows)]).lower()
    if "a4w4" in names or "fmoe" in names or "q_dtype_w" in rows[0] or "dtype" in rows[0]:
        raise BadInput(f"{label} is not for the block-scaled FP8 GEMM. Name it in engine.env.")
    return "preshuffle" in names


def widest_m(m: int, n: int) -> int:
    """The last M that AITER tries for a product. A row with it serves every M that rounds to it."""
    if m > 8192 and n > 4096:
        return 8192
    return 1 << (m - 1).bit_length()  # the next power of two


def covers(shapes: Container[tuple[int, ...]], m: int, n: int, k: int) -> bool:
    """Whether AITER finds a row. It tries M, then M padded a little, and then `widest_m`."""
    return any((tried, n, k) in shapes for tried in (m, _padded_m(m), widest_m(m, n)))


def _padded_m(m: int) -> int:
    """M rounded up to a multiple of 16, or of more where it is large."""
    steps = ((256, 16), (1024, 32), (4096, 64))
    step = next((step for up_to, step in steps if m <= up_to), 128)
    return math.ceil(m / step) * step
