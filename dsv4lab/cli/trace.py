"""The command that reads a profiler's trace."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dsv4lab.base.files import Json
from dsv4lab.cli.common import AsJson, answering, judged, tell
from dsv4lab.conclusion import Conclusion

if TYPE_CHECKING:
    from dsv4lab.tools.traces import Trace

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
        paths = [file, second] if second else [file]
        read = [traces.read(path, rules) for path in paths]
        checks = [each.check(str(path)) for path, each in zip(paths, read, strict=True)]
        answer |= judged(checks) | _as_json(read[0])
        if second:
            rows = traces.side_by_side(*read)
            answer |= {"second": _as_json(read[1]), "side_by_side": rows}
            tell(as_json, _table(rows))
        else:
            tell(as_json, _table_of_paths(read[0]))
        for path, each in zip(paths, read, strict=True):
            tell(as_json, "")
            if second:
                tell(as_json, f"{path}:")
            if len(each.ranks) > 1:
                tell(as_json, _table(each.ranks), "")
            tell(as_json, *each.lines())
            tell(as_json, *(f"Warning: {line}" for line in each.caveats()))
        answer["not_judged"] = Conclusion([], checks=checks).gaps()
        tell(as_json, *answer["not_judged"])


def _as_json(read: "Trace") -> Json:
    return read.to_json() | {"lines": list(read.lines()), "warnings": list(read.caveats())}


def _table_of_paths(read: "Trace") -> str:
    from tabulate import tabulate

    rows = []
    for path in read.paths():
        rows.append([path["ms"], path["share"], path["launches"], path["path"]])
        for kernel in path["kernels"]:
            rows.append([kernel["ms"], None, kernel["launches"], f"- {kernel['name']}"])
    headers = ["ms", "share", "launches", "path, and its top kernels"]
    return tabulate(rows, headers, tablefmt="plain", floatfmt=[",.2f", ".1%"], intfmt=",")


def _table(rows: Sequence[Mapping[str, object]]) -> str:
    from tabulate import tabulate

    return tabulate(rows, headers="keys", tablefmt="plain", floatfmt=",.2f")
