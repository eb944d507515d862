"""Bring what an earlier release stored up to date, in memory. Its files stay as they are.

A conclusion of release 83a1bad has no badges, headlines or facts. They are taken from the tables
that its notebooks stored. One of release df79ab5 has no checks, and keeps its verdict as it was.
"""

from pathlib import Path

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say

BELOW_MARK = "That is below the pass mark of {mark:.0%}."
ADVICE = ("Use {key}", "At {lengths} tokens")  # how the templates of a sweep's advice start


def conclusion(folder: Path, index: Json) -> Json:
    """The conclusion in the index of this stage's folder, with all that today's has."""

    def table(stage: str, name: str) -> list[Json]:
        path = folder / f"table-{name}.json"
        return files.read_json(path)["rows"] if folder.name == stage and path.exists() else []

    old, new = index["conclusion"], Conclusion([])
    status = "passed" if old["passed"] else "failed"
    new.facts["below_mark"] = any(line["template"] == BELOW_MARK for line in old["lines"])
    new.badges = [{"name": r["gate"], "status": r["status"]} for r in table("launch", "gates")]
    if folder.name == "canary":
        new.badges.append({"name": "canary", "status": status})
    if counts := table("needle", "rates") or table("tool_calls", "manners"):
        passed = sum(row["pass"] for row in counts)
        judged = sum(row.get("judged", row["pass"] + row.get("wrong", 0)) for row in counts)
        name = "needles" if folder.name == "needle" else "tool calls"
        status = "mixed" if old["passed"] and passed < judged else status
        new.badges.append({"name": name, "status": status, "score": f"{passed}/{judged}"})
    for row in table("download", "model"):
        new.facts["revision"] = row["revision"]
    if patches := table("patches", "patches"):
        texts = {e["title"]["text"]: Path(e["file"]).name for e in index["exhibits"]}
        new.facts["built"] = [row["id"] for row in patches if row["built"] == "ours"]
        new.facts["files"] = patched = table("patches", "files")
        for row in patched:
            path = folder / f"{texts.get(row['path'])}.txt"
            row["diff"] = path.read_text(encoding="utf-8") if path.exists() else ""
    cases = [row for row in table("negative_cases", "cases") if row["result"] != "unplanned"]
    if kinds := ", ".join(dict.fromkeys(row["found"] for row in cases if row["found"] != "none")):
        new.headlines.append(("Failures", say("Provoked on purpose: {kinds}.", kinds=kinds)))
    lines = [["Load", line] for line in old["lines"][:1] if folder.name == "load"]
    for line in old["lines"] if folder.name == "topk_sweep" else ():
        inner = line["values"]["line"] if "arm" in line["values"] else line
        if isinstance(inner, dict) and inner["template"].startswith(ADVICE):
            lines.append(["What to use", line])
    return with_verdict(new.to_json() | ({"headlines": lines} if lines else {}) | dict(old))


def with_verdict(old: Json) -> Json:
    """A conclusion that says only whether it passed, with today's `verdict` and `checks`."""
    verdict = "passed" if old["passed"] else "failed"
    return old | {"verdict": verdict, "checks": [], "reasons": []}
