"""A survey of patches as a table and a conclusion."""

from dsv4lab.conclusion import Conclusion, Sentence, say
from dsv4lab.files import Json
from dsv4lab.patches import catalogue
from dsv4lab.patches.survey import Survey, patched_files

ORDER = ("needed", "review", "use_flag", "optional", "fixed_upstream", "not_applicable")
COLUMNS = ("id", "status", "built", "reason", "evidence")
UNTRIED = say("None of these patches has run on an AMD GPU.")
UNSEEN = say(
    "The image's source was not read, so none of the workbench's own patches is mounted. "
    "Copy its packages out, and name the folder in patches.vllm_dir."
)


def rows(survey: Survey) -> list[Json]:
    """One row a patch. Those that call for action come first."""
    return [{key: row[key] for key in COLUMNS} for row in described(survey)]


def described(survey: Survey) -> list[Json]:
    """The rows, with each patch's symptom, conditions and risk."""
    found = []
    for id, finding in sorted(survey.findings.items(), key=lambda f: ORDER.index(f[1].status)):
        facts = vars(catalogue.patches()[id]) | vars(finding) | {"built": survey.built.get(id)}
        found.append({key: facts[key] for key in (*COLUMNS, "symptom", "applies", "risk")})
    return found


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
            text = "{id} ({status}): {reason}"
            found.append(say(text, id=row["id"], status=row["status"], reason=row["reason"]))
    return found + survey.pack.warnings


def conclude(survey: Survey) -> Conclusion:
    version, gpu = str(survey.install.version), survey.gpu or say("a machine with no AMD GPU")
    needed = [id for id, finding in survey.findings.items() if finding.status == "needed"]
    text = "vLLM {version} on {gpu} needs {count} of the patches."
    lines = [say(text, count=len(needed), version=version, gpu=gpu)]
    if upgrades := {patch.upgrade for id in needed if (patch := catalogue.patches()[id]).upgrade}:
        text = "For some defects here, upgrading to {release} is the better cure."
        lines.insert(0, say(text, release=max(map(str, upgrades))))
    if survey.built:
        text = "The overlay holds: {ids}. The installed vLLM is unchanged."
        lines.append(say(text, ids=", ".join(survey.built)))
    if survey.gpu:
        lines.append(UNTRIED)
    patched = patched_files(survey)
    listed = zip(checksums(survey, patched), patched, strict=True)
    facts: Json = {"built": [id for id, by in survey.built.items() if by == "ours"]}
    facts["files"] = [row | {"diff": file["diff"]} for row, file in listed]
    return Conclusion(lines, warnings(survey), facts=facts)
