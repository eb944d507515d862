"""Choosing a table's rows and columns, as in `rates[target_tokens=2K].pass_rate`."""

import re
from typing import Any

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.base.language import LANGUAGES
from dsv4lab.conclusion import tokens_label
from dsv4lab.errors import BadInput, suggest
from dsv4lab.frames import columns
from dsv4lab.report import pages
from dsv4lab.report.article.names import Item
from dsv4lab.report.article.sentence_values import Share

MAX_ROWS = 200
MAX_SUGGESTED = 12
COMMA = re.compile("[,，]")
BETWEEN_TESTS = re.compile("[,，](?=[^,，]*=)")  # a value may hold a comma too


def narrowed(table: Item, where: str | None, wanted: str) -> Item:
    """The rows that pass the tests in `where`, with the `wanted` columns. One cell is a value."""
    rows = table.content["rows"]
    known = columns(rows)
    tests = _tests(where) if where else []
    names = [name.strip() for name in COMMA.split(wanted)] if wanted else known
    for name in names + [column for column, _ in tests]:
        if name not in known:
            hint = suggest(name, known) or f" It has: {', '.join(known)}."
            raise BadInput(f"The table has no column '{name}'.{hint}")
    for column, value in tests:
        rows = _matching(rows, column, value)

    if wanted and len(rows) == len(names) == 1:
        return Item("value", _value_of_cell(names[0], rows[0].get(names[0])))
    if len(rows) > MAX_ROWS:
        raise BadInput(f"{len(rows):,} rows is over the limit of {MAX_ROWS}. Choose some with [].")
    if not wanted:  # empty columns are left out
        names = [name for name in names if any(row.get(name) not in (None, "") for row in rows)]
    return table._replace(content=table.content | {"rows": rows, "columns": names})


def _tests(where: str) -> list[tuple[str, str]]:
    """The column and the value of each test in `a=1, b='x'`."""
    tests = []
    for test in BETWEEN_TESTS.split(where):
        column, _, value = test.partition("=")
        tests.append((column.strip(), value.strip().strip("'\"")))
    return tests


def _matching(rows: list[Json], column: str, value: str) -> list[Json]:
    matching = [row for row in rows if value in _spellings(column, row.get(column))]
    if not matching:
        present = list(dict.fromkeys(str(display.plain(row.get(column))) for row in rows))
        raise BadInput(
            f"No row has {column}={value}. It has: {', '.join(present[:MAX_SUGGESTED])}."
        )
    return matching


def _spellings(column: str, cell: Any) -> list[str]:
    """The ways to write a cell's value between [ and ]."""
    value = display.plain(cell)
    spellings = [str(value), str(value).lower(), display.cell_text(column, value)]
    if type(value) in (int, float):
        spellings.append(f"{value:g}")
    if type(value) is int:
        spellings.append(tokens_label(value))
    return spellings


def _value_of_cell(column: str, cell: Any) -> Any:
    """One cell as a value: a number, or its words in each language."""
    if cell is None:
        raise BadInput("That cell is empty.")
    if type(cell) in (int, float):
        return Share(cell) if column in display.SHARES else cell
    return {language: pages.cell(language, column, cell) for language in LANGUAGES}
