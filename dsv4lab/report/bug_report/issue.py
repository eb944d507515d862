"""The text of issue.md, under the headings of vLLM's form for a bug.

All that comes from a model, a log or a user goes through `fenced` or `escaped`, and so stays text.
"""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import jinja2

from dsv4lab.base.files import Json
from dsv4lab.base.publishing import Scrubber
from dsv4lab.client.endpoint import PATHS
from dsv4lab.report.article.escaping import escaped, fenced
from dsv4lab.report.bug_report.setting import Setting
from dsv4lab.report.bug_report.symptom import Cause, Symptom
from dsv4lab.server import engines

PATCH = "vllm.patch"
REQUEST = "request.json"
LONGEST_INLINE_REQUEST = 700  # characters
MOST_NAMES = 8  # of patches
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
EXITS = "It exits with 1 while the fault is there, 0 once it is gone, and 3 if it cannot tell."
EXITS_WHEN_BLIND = "It exits with 1 on a wrong answer, and else with 3, since {why}."


def text(
    symptom: Symptom, setting: Setting, causes: list[Cause], attached: list[str], scrub: Scrubber
) -> str:
    versions = setting.versions()
    width = max(map(len, versions), default=0)
    blind = symptom.options.get("blind")
    values = {
        "title": title(symptom, setting, causes),
        "versions": "\n".join(f"{label:{width}}  {value}" for label, value in versions.items()),
        "caveats": [*caveats(setting), *(f"**{each.warning}**" for each in causes if each.warning)],
        "launch": setting.launch(),
        "exits": EXITS_WHEN_BLIND.format(why=blind) if blind else EXITS,
        "summary": " ".join(
            filter(None, [_as_a_sentence(symptom.title), symptom.asked, *symptom.seen])
        ),
        "launch_note": _launch_note(setting),
        "script_note": symptom.script_note,
        "curl": _curl(symptom, setting.served_name),
        "expected": symptom.expected,
        "got": symptom.got,
        "causes": [vars(cause) for cause in causes],
        "traceback": setting.traceback(),
        "attached": attached,
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"escaped": _in_a_line, "fenced": fenced}
    page = templates.get_template("issue.md").render(scrub.data(values))
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], page)


def _in_a_line(words: str) -> str:
    """Like `escaped`, and GitHub notifies nobody of it."""
    return escaped(words).replace("@", "@&#8203;")


def title(symptom: Symptom, setting: Setting, causes: list[Cause]) -> str:
    model = setting.model.rpartition("/")[2]
    if setting.profile.model.source == "canary":
        model = "DeepSeek-V4"
    hardware = f"{setting.machine.get('hardware')} {setting.machine.get('torch')}"
    if setting.machine.get("emulated") or re.search(r"gfx\d|rocm|\bMI\d", hardware):
        model += " on ROCm"
    return ", ".join(
        [f"{model}: {symptom.title}", *(cause.title for cause in causes if cause.title)]
    )


def caveats(setting: Setting) -> Iterator[str]:
    """What a maintainer would want to know before spending time on it, as Markdown."""
    profile = setting.profile
    if not setting.is_ours:
        yield "**The server was only asked.** Its version, flags and patches were not recorded."
    elif not engines.is_vllm(profile):
        yield f"**The engine was {engines.label(profile)}, and not vLLM.**"
    elif setting.patched is None:
        yield "**vLLM may have been patched.** The run did not keep this server's patches."
    elif setting.patched:
        names = setting.patch_names()
        listed = ", ".join(map(_in_a_line, names[:MOST_NAMES]))
        more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
        yield (
            f"**vLLM was patched,** with {listed}{more}. `{PATCH}` has every change, and applies "
            "with `patch -p1` in the folder that holds `vllm/`."
        )
    if gpu := setting.machine.get("emulated"):
        yield (
            f"**The GPU ({_in_a_line(gpu)}) was emulated.** vLLM's ROCm code ran on other "
            "hardware, with stand-ins for AITER. No AMD GPU has shown this."
        )
    if profile.model.source == "canary":
        yield (
            "**The model is a stand-in:** dsv4lab's canary, a small DeepSeek-V4 in the real "
            "checkpoint format. Its right logprobs come from transformers in float32."
        )
    elif setting.is_stand_in:
        yield f"**The model is a small stand-in** for DeepSeek-V4: {_in_a_line(setting.model)}."
    for defect in setting.run.read().get("defects", ()):
        yield f"dsv4lab had warned of this server: {_in_a_line(defect['text'])}"


def _launch_note(setting: Setting) -> str:
    model = setting.profile.model
    notes = []
    if model.is_ours:
        notes.append(
            f"`dsv4lab setup cpu --set model.source={model.source} --set model.id={model.id}` "
            "makes that model, and prints its folder."
        )
    if model.source == "modelscope":
        notes.append("The weights came from ModelScope.")
    if model.overrides:
        notes.append("The run had the values of `--hf-overrides` in a copy of `config.json`.")
    if setting.names_a_local_file:
        notes.append("TODO before you post: attach the files of yours that this launch names.")
    return " ".join(notes)


def _as_a_sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:]}."


def single_request(symptom: Symptom, model: str) -> Json | None:
    """The body of a request that shows the fault by itself, and so can be sent by hand."""
    is_alone = [len(requests) for requests in symptom.rounds] == [1]
    if not is_alone or symptom.options.keys() & {"fault", "filling_tries", "blind"}:
        return None
    return {"model": model} | symptom.rounds[0][0].body


def is_long(body: Json) -> bool:
    return len(json.dumps(body, ensure_ascii=False)) > LONGEST_INLINE_REQUEST


def _curl(symptom: Symptom, model: str) -> str | None:
    if not (body := single_request(symptom, model)):
        return None
    path = PATHS["chat" if "messages" in body else "completion"]
    data = f"@{REQUEST}" if is_long(body) else shlex.quote(json.dumps(body, ensure_ascii=False))
    return f"curl http://127.0.0.1:8000{path} -H 'Content-Type: application/json' \\\n  -d {data}"
