"""The command `compare`."""

import typer

from dsv4lab.cli.common import AsJson, answering, tell
from dsv4lab.cli.publish import RunName
from dsv4lab.experiments import stats
from dsv4lab.report import compare as comparing
from dsv4lab.report.choice import Choice

app = typer.Typer()


@app.command()
def compare(first: RunName, second: RunName, as_json: AsJson = False) -> None:
    """Show what changed between two runs, and what moved. Exits 1 on a regression."""
    with answering(as_json) as answer:
        runs = Choice.stored().find(first), Choice.stored().find(second)
        changes, results = comparing.changes(*runs), comparing.results(*runs)
        worse = [row["what"] for row in results if row["verdict"] in (stats.WORSE, stats.CHANGED)]
        judged, left_out = comparing.judged(results), comparing.left_out(*runs)
        verdict = f"Results judged: {judged} of {len(results)}. Regressions: {len(worse)}."
        if not judged:
            why = "they have too little data" if results else "they share no result"
            verdict = f"Nothing was judged, since {why}. That does not show the runs to be alike."
        answer |= {"ok": not worse, "changes": changes, "results": results, "regressions": worse}
        answer |= {"judged": judged, "left_out": left_out, "summary": verdict}
        tell(as_json, f"{runs[0].name} -> {runs[1].name}", "")
        tell(as_json, "Changed:" if changes else "Nothing was changed.")
        tell(as_json, *map("  {area:12} {what}: {first} -> {second}".format_map, changes))
        tell(as_json, *(("", "Results:") if results else ()))
        tell(as_json, *map("  {verdict:15} {what}: {first} -> {second}".format_map, results))
        if left_out:
            rest = f"; and {len(left_out) - 8} more" if len(left_out) > 8 else ""
            tell(as_json, "", f"Not measured alike in both: {'; '.join(left_out[:8])}{rest}.")
        tell(as_json, "", verdict)
