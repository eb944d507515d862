"""The command that reads a profiler's trace."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dsv4lab.base.files import Json
from dsv4lab.cli.common import AsJson, answering, judged, tell
from dsv4lab.conclusion import Conclusion

app = typer.Typer()


@app.command()
def trace(
    file: Annotated[Path, Argument(help="A trace, plain or gzip, or a folder of ranks.")],
    second: Annotated[Path | None, Argument(help="Another, to set beside it.")] = None,
    rules: Annotated[Path | None, Option(help="Rules of your own, tried first.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show where the time goes in a trace of torch's profiler. Exits 3 if it lacks kernels."""
    from dsv4lab.tools import traces

    with answering(as_json) as answer:
        read = [traces.read(path, rules) for path in (file, second) if path]
        found: list[Json] = [
            t.to_json() | {"lines": [*t.lines()], "warnings": [*t.caveats()]} for t in read
        ]
        checks = [each.check(str(path)) for path, each in zip((file, second), read, strict=False)]
        answer |= judged(checks) | found[0]
        if second:
            rows = traces.side_by_side(*read)
            answer |= {"second": found[1], "side_by_side": rows}
            tell(as_json, *_columns(rows))
        else:
            tell(as_json, *_paths(answer["paths"]))
        for path, each in zip((file, second), found, strict=False):
            tell(as_json, "", *([f"{path}:"] if second else ()))
            tell(as_json, *([*_columns(each["ranks"]), ""] if each["ranks"][1:] else ()))
            tell(as_json, *each["lines"], *(f"Warning: {line}" for line in each["warnings"]))
        answer["not_judged"] = Conclusion([], checks=checks).gaps()
        tell(as_json, *answer["not_judged"])


def _paths(paths: list[Json]) -> Iterator[str]:
    yield f"{'ms':>10} {'share':>6} {'launches':>9}  path, and its top kernels"
    for row in paths:
        yield "{ms:10,.2f} {share:6.1%} {launches:9,}  {path}".format_map(row)
        yield from map("{ms:10,.2f} {launches:16,}      {name}".format_map, row["kernels"])


def _columns(rows: list[Json]) -> Iterator[str]:
    cells = [[f"{v:,.2f}" if isinstance(v, float) else str(v) for v in r.values()] for r in rows]
    widths = [max(map(len, column)) for column in zip(rows[0], *cells, strict=True)]
    for first, *rest in (rows[0], *cells):
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
