"""Makes a profile from a command, a script, a compose file or vLLM's own YAML. Nothing is run."""

import re
import tempfile
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from dsv4lab import profile
from dsv4lab.base import files, privacy
from dsv4lab.base.typed import values
from dsv4lab.errors import BadInput
from dsv4lab.tools.importing import launches, writing
from dsv4lab.tools.importing.launches import Launch
from dsv4lab.tools.importing.reading import Reading, said
from dsv4lab.tools.importing.shell import Command

FENCED = re.compile(r"(?ms)^[ \t]*+(?:```|~~~)[`~ ]*+(\w*+)[^\n]*\n(.*?)(?:^[ \t]*+(?:```|~~~)|\Z)")
LANGUAGES = ("", "bash", "console", "sh", "shell", "text", "txt", "yaml", "yml", "zsh")
# As in `$ `, `(env) me@box:~$ ` and `[root@box ~]# `, and a notebook's `!`.
PROMPT = r"(?m)^[ \t]*(?:\(\S+\) )?(?:(?:\[?[\w.-]+@[^\n#$]{1,200}[#$]|[$%\u276f]) |!(?=\w))"
YAML_START = re.compile(r"(?:\s|#[^\n]*|---)*+(?:\{\s*\"|[\"']?[\w.+-]+[\"']?:\s)")


@dataclass(frozen=True)
class Imported:
    text: str  # of the profile
    left_out: list[str]  # what it does not carry over, each with the reason
    notes: list[str]  # what was assumed or changed


def convert(text: str, source: Path, variables: dict[str, str], pick: int = 1) -> Imported:
    """The profile for a launch in `text`, which was read from `source`.

    `variables` stand for the environment that it is run in. `pick` chooses among several launches.
    """
    if re.search(r"[\0-\x08]", text):
        raise BadInput(f"{source.name} is not text.")
    reading = Reading(source, variables, secrets=set(privacy.secrets()))
    found = _launches(text, Command([], variables, str(source.parent)), reading)
    found = [launch for launch in found if launch.command.reached] or found
    if not found:
        raise BadInput(
            f"{source.name} starts no vLLM server that can be seen. Give the file that has "
            "`vllm serve`, vllm.entrypoints.openai.api_server, `docker run` or vLLM's YAML."
        )
    if not 0 < pick <= len(found):
        raise BadInput(f"--pick is {pick}, and {source.name} has {len(found)} to choose from.")
    settings = writing.settings(found[pick - 1], reading)
    for number, launch in enumerate(found, 1):
        if number != pick:
            reading.leave(f"Line {launch.command.line}", said("another", number=number))
    if reading.others:
        reading.leave(f"Other commands ({', '.join(sorted(reading.others)[:20])})", said("others"))
    if reading.assumed:
        reading.notes.append(said("assumed", names=", ".join(sorted(reading.assumed))))
    secrets = sorted(reading.secrets, key=len, reverse=True)
    left_out = privacy.redact(list(dict.fromkeys(reading.left_out)), secrets)
    notes = privacy.redact(list(dict.fromkeys(reading.notes)), secrets)
    text = "".join(map(_comment, [*(f"Left out. {line}" for line in left_out[:50]), *notes[:50]]))
    text += writing.as_yaml({"about": f"Imported from {source.name}."} | settings)
    with tempfile.TemporaryDirectory() as folder:  # nothing that would not load is handed out
        files.write(trial := Path(folder, "imported.yaml"), text)
        profile.load(trial)
    return Imported(text, left_out, notes)


def _comment(text: str) -> str:
    plain = "".join(filter(str.isprintable, text[:1000]))
    return "# " + "\n#   ".join(textwrap.wrap(plain, 96, break_on_hyphens=False)) + "\n"


def _launches(text: str, start: Command, reading: Reading) -> list[Launch]:
    """The launches in what was pasted. Of Markdown, only the blocks of shell and YAML are read."""
    blocks = [block.span(2) for block in FENCED.finditer(text) if block[1].lower() in LANGUAGES]
    found, script = [], ""
    for first, last in blocks or [(0, len(text))]:
        block, line = text[first:last], text.count("\n", 0, first)
        if YAML_START.match(block) and not _is_heading(block):
            found += _in_yaml(textwrap.dedent(block), replace(start, line=line + 1), reading)
        else:
            script += "\n" * (line - script.count("\n")) + textwrap.dedent(block)
    script = re.sub(r"(\\[ \t]*+\n)> ", r"\1", re.sub(PROMPT, "", script.replace("\u200b", "")))
    script = re.sub(r"(?m)^`([^`\n]+)`$", r"\1", script)
    return [*launches.in_script(script, start, reading), *found]


def _is_heading(text: str) -> bool:
    """Whether what starts like YAML is only a line such as "Command:" above a command."""
    has_command = re.search(r"(?m)^\W{0,4}(vllm serve|docker run|python\S* -m) ", text)
    return bool(has_command and not re.search(r"(?m)^(services|image):", text))


def _in_yaml(text: str, start: Command, reading: Reading) -> list[Launch]:
    """The launches of a compose file or of vLLM's own YAML."""
    data = values.parse(text, reading.source.name, foreign=True)
    if not isinstance(data, dict) or data.keys() & {"apiVersion", "extends", "engine"}:
        raise BadInput(f"{reading.source.name} is YAML, but not a compose file or vLLM's config.")
    if "services" in data or "image" in data:
        compose = data if "services" in data else {"services": {"one": data}}
        return list(launches.in_compose(compose, start, reading))
    return [Launch(start, config=text)]
