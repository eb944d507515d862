"""Completes a conclusion of release 83a1bad, which has no badges, headlines or facts.

They are taken from the tables that its notebooks stored, and from its sentences' templates.
"""

from pathlib import Path

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Badge, Conclusion, say

BELOW_MARK = "That is below the pass mark of {mark:.0%}."
ADVICE = ("Use {key}", "At {lengths} tokens")  # how the templates of a sweep's advice start


def with_facts(folder: Path, index: Json) -> Json:
    old = index["conclusion"]
    new = Conclusion([], badges=_badges(folder, old["passed"]), facts=_facts(folder, index))
    new.facts["below_mark"] = any(line["template"] == BELOW_MARK for line in old["lines"])
    cases = _table(folder, "negative_cases", "cases")
    provoked = [row["found"] for row in cases if row["result"] != "unplanned"]
    if kinds := ", ".join(dict.fromkeys(kind for kind in provoked if kind != "none")):
        new.headlines.append(("Failures", say("Provoked on purpose: {kinds}.", kinds=kinds)))
    stored = new.to_json()
    stored["headlines"] += _headlines(folder.name, old["lines"])
    return stored | dict(old)


def _table(folder: Path, stage: str, name: str) -> list[Json]:
    """A stored table, if the folder is that of this stage."""
    path = folder / f"table-{name}.json"
    return files.read_json(path)["rows"] if folder.name == stage and path.exists() else []


def _badges(folder: Path, has_passed: bool) -> list[Badge]:
    status = "passed" if has_passed else "failed"
    if folder.name == "canary":
        return [{"name": "canary", "status": status}]
    if counts := _table(folder, "needle", "rates") or _table(folder, "tool_calls", "manners"):
        passed = sum(row["pass"] for row in counts)
        judged = sum(row.get("judged", row["pass"] + row.get("wrong", 0)) for row in counts)
        if has_passed and passed < judged:
            status = "mixed"
        name = "needles" if folder.name == "needle" else "tool calls"
        return [{"name": name, "status": status, "score": f"{passed}/{judged}"}]
    gates = _table(folder, "launch", "gates")
    return [{"name": row["gate"], "status": row["status"]} for row in gates]


def _facts(folder: Path, index: Json) -> Json:
    facts: Json = {}
    for row in _table(folder, "download", "model"):
        facts["revision"] = row["revision"]
    if patches := _table(folder, "patches", "patches"):
        stems = {each["title"]["text"]: Path(each["file"]).name for each in index["exhibits"]}
        facts["built"] = [row["id"] for row in patches if row["built"] == "ours"]
        facts["files"] = _table(folder, "patches", "files")
        for row in facts["files"]:
            path = folder / f"{stems.get(row['path'])}.txt"
            row["diff"] = path.read_text(encoding="utf-8") if path.exists() else ""
    return facts


def _headlines(stage: str, lines: list[Json]) -> list[list[object]]:
    if stage == "load":
        return [["Load", line] for line in lines[:1]]
    if stage == "topk_sweep":
        return [["What to use", line] for line in lines if _is_advice(line)]
    return []


def _is_advice(line: Json) -> bool:
    inner = line["values"]["line"] if "arm" in line["values"] else line
    return isinstance(inner, dict) and inner["template"].startswith(ADVICE)
