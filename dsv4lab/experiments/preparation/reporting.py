"""How the report presents the stages that prepare a run."""

from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, say
from dsv4lab.lab import Lab
from dsv4lab.report import outline
from dsv4lab.report.presentation import PUBLISHED, Presentation


def _published_versions(lab: Lab, study: Json) -> Conclusion | None:
    rows = [{"what": name, "value": value} for name, value in study.get("environment", {}).items()]
    lab.table("versions", "Versions", rows)
    return Conclusion([], checks=[PUBLISHED]) if rows else None


Presentation(
    "environment",
    place=90,
    leads=("table-differences", "table-versions"),
    section=outline.ENVIRONMENT,
    published=_published_versions,
).register()
Presentation("download", place=91, leads=()).register()
Presentation("runtime_tree", place=92).register()
Presentation(
    "patches",
    place=80,
    about=say(
        "A patch is a small change to a copy of vLLM. The installed package is never edited."
    ),
    leads=(),
    section=outline.PATCHES,
).register()
Presentation("report", place=99).register()
