"""Makes a profile from a command, a script, a compose file or vLLM's own YAML. Nothing is run.

    convert("vllm serve /models/flash -tp 2", Path("start.sh"), variables={}).text

That is a profile with model.dir /models/flash and the flag tensor-parallel-size 2. shell.py finds a
script's commands, launches.py the servers among them, and arguments.py their flags. writing.py
makes the settings.
"""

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
from dsv4lab.tools.importing.reading import Reading
from dsv4lab.tools.importing.shell import Command

FENCED = re.compile(r"(?ms)^[ \t]*+(?:```|~~~)[`~ ]*+(\w*+)[^\n]*\n(.*?)(?:^[ \t]*+(?:```|~~~)|\Z)")
LANGUAGES = ("", "bash", "console", "sh", "shell", "text", "txt", "yaml", "yml", "zsh")
# As in `$ `, `(env) me@box:~$ ` and `[root@box ~]# `, and a notebook's `!`.
PROMPT = r"(?m)^[ \t]*(?:\(\S+\) )?(?:(?:\[?[\w.-]+@[^\n#$]{1,200}[#$]|[$%\u276f]) |!(?=\w))"
MOST_COMMENTS = 50  # of each kind, at the top of the profile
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
    every = _launches(text, Command([], variables, str(source.parent)), reading)
    choices = [launch for launch in every if launch.command.reached] or every
    if not choices:
        raise BadInput(
            f"{source.name} starts no vLLM server that can be seen. Give the file that has "
            "`vllm serve`, vllm.entrypoints.openai.api_server, `docker run` or vLLM's YAML."
        )
    if not 0 < pick <= len(choices):
        raise BadInput(f"--pick is {pick}, and {source.name} has {len(choices)} to choose from.")
    settings = writing.settings(choices[pick - 1], reading)
    _note_the_rest(choices, pick, reading)
    secrets = sorted(reading.secrets, key=len, reverse=True)
    left_out = privacy.redact(list(dict.fromkeys(reading.left_out)), secrets)
    notes = privacy.redact(list(dict.fromkeys(reading.notes)), secrets)
    comments = [f"Left out. {line}" for line in left_out[:MOST_COMMENTS]] + notes[:MOST_COMMENTS]
    text = "".join(map(_comment, comments))
    text += writing.as_yaml({"about": f"Imported from {source.name}."} | settings)
    with tempfile.TemporaryDirectory() as folder:  # nothing that would not load is handed out
        draft = Path(folder, "imported.yaml")
        files.write(draft, text)
        profile.load(draft)
    return Imported(text, left_out, notes)


def _note_the_rest(choices: list[Launch], pick: int, reading: Reading) -> None:
    """Note the launches and commands that were passed over, and the variables that were assumed."""
    for number, launch in enumerate(choices, 1):
        if number != pick:
            why = f"it starts another server. Import that one with --pick {number}"
            reading.leave(f"Line {launch.command.line}", why)
    if reading.others:
        names = ", ".join(sorted(reading.others)[:20])
        why = "they are not run, and the files that they name are not read"
        reading.leave(f"Other commands ({names})", why)
    if reading.assumed:
        names = ", ".join(sorted(reading.assumed))
        reading.notes.append(
            f"These are taken as not set: {names}. Give a value with --var NAME=VALUE."
        )


def _comment(text: str) -> str:
    plain = "".join(filter(str.isprintable, text[:1000]))
    return "# " + "\n#   ".join(textwrap.wrap(plain, 96, break_on_hyphens=False)) + "\n"


def _launches(text: str, start: Command, reading: Reading) -> list[Launch]:
    """The launches in what was pasted. Of Markdown, only the blocks of shell and YAML are read."""
    blocks = [block.span(2) for block in FENCED.finditer(text) if block[1].lower() in LANGUAGES]
    in_yaml = []
    script = ""  # the blocks of shell, each on the lines that it has in the file
    for first, last in blocks or [(0, len(text))]:
        block = text[first:last]
        lines_before = text.count("\n", 0, first)
        if YAML_START.match(block) and not _is_heading(block):
            at_block = replace(start, line=lines_before + 1)
            in_yaml += _in_yaml(textwrap.dedent(block), at_block, reading)
        else:
            script += "\n" * (lines_before - script.count("\n")) + textwrap.dedent(block)
    return [*launches.in_script(_as_typed(script), start, reading), *in_yaml]


def _as_typed(script: str) -> str:
    """A script without what a terminal or a chat adds to it."""
    script = script.replace("\u200b", "")  # a space of no width
    script = re.sub(PROMPT, "", script)
    script = re.sub(r"(\\[ \t]*+\n)> ", r"\1", script)  # the prompt of a line that continues
    return re.sub(r"(?m)^`([^`\n]+)`$", r"\1", script)  # Markdown's quotes around a whole line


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
