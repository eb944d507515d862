"""A survey of patches as a table and a conclusion."""

from __future__ import annotations

from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.files import Json
from dsv4lab.patches import catalogue
from dsv4lab.patches.survey import Survey

ORDER = ("needed", "review", "use_flag", "optional", "fixed_upstream", "not_applicable")
UNTRIED = say("None of these patches has run on an AMD GPU.")
UNSEEN = say(
    "The image's source was not read, so none of the workbench's own patches is mounted. "
    "Copy its packages out, and name the folder in patches.vllm_dir."
)


def rows(survey: Survey) -> list[Json]:
    """Those that call for action come first."""
    patches = catalogue.patches()
    found = [
        {
            "id": id,
            "status": finding.status,
            "built": survey.built.get(id),
            "reason": finding.reason,
            "evidence": patches[id].evidence,
        }
        for id, finding in survey.findings.items()
    ]
    return sorted(found, key=lambda row: ORDER.index(str(row["status"])))


def described(survey: Survey) -> list[Json]:
    patches = catalogue.patches()
    return [
        row | {key: getattr(patches[row["id"]], key) for key in ("symptom", "applies", "risk")}
        for row in rows(survey)
    ]


def checksums(survey: Survey, changed: list[Json]) -> list[Json]:
    named = {path: {"variable": name} for name, path in survey.pack.variables.items()}
    return [
        {"path": file["path"], "patches": ", ".join(file["patches"]), "sha256": file["sha256"]}
        | named.get(file["path"], {})
        for file in changed
    ]


def warnings(survey: Survey) -> list[Sentence]:
    found = [UNSEEN] if survey.install.unseen else []
    for row in rows(survey):
        if survey.install.unseen and row["status"] == "review":
            continue
        if row["status"] == "needed" and not row["built"]:
            text = "The patch {id} is needed, and is skipped or comes only from a pack: {reason}"
            found.append(say(text, id=row["id"], reason=row["reason"]))
        elif row["status"] in ("review", "use_flag") and not row["built"]:
            found.append(
                say("{id} ({status}): {reason}", **{k: row[k] for k in ("id", "status", "reason")})
            )
    return found + survey.pack.warnings


def conclude(survey: Survey) -> Conclusion:
    facts = {
        "version": str(survey.install.version),
        "gpu": survey.gpu or say("a machine with no AMD GPU"),
    }
    needed = [id for id, finding in survey.findings.items() if finding.status == "needed"]
    lines = [
        say("vLLM {version} on {gpu} needs {count} of the patches.", count=len(needed), **facts)
    ]
    if upgrades := {patch.upgrade for id in needed if (patch := catalogue.patches()[id]).upgrade}:
        text = "For some defects here, upgrading to {release} is the better cure."
        lines.insert(0, say(text, release=max(map(str, upgrades))))
    if survey.built:
        lines.append(
            say(
                "The overlay holds: {ids}. The installed vLLM is unchanged.",
                ids=", ".join(survey.built),
            )
        )
    return Conclusion(lines + [UNTRIED] * bool(survey.gpu), warnings(survey))
