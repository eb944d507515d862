"""Finds where a server is started: in a command, behind a wrapper, or in a container."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.errors import BadInput
from dsv4lab.tools.importing import shell
from dsv4lab.tools.importing.reading import TABLES, UNKNOWN, Reading, said, unknown, why_unknown
from dsv4lab.tools.importing.shell import Command
from dsv4lab.tools.importing.words import Scanner, whole

START = re.compile(r"vllm serve |-m vllm\.entrypoints\.(?:cli\.main serve|([\w.]+api_server)) ")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
IMAGE = re.compile(r"[\w./:-]*vllm[\w-]*[:@]")
OF_VLLM = re.compile(r"(?i:vllm)|--(max-model-len|tensor-parallel-size|gpu-memory-util)|^\0")
# A container's command that starts with a flag or a model, and not with a program.
ARGUMENTS = re.compile(r"(?!\S*(\b(ba)?sh|\.py|python[\d.]*)( |$))(--|\S*[/\0]|\S+ --)")
WRAPPERS = TABLES["wrappers"] + TABLES["quiet_wrappers"]
MAX_WRAPPER_WORDS = 100


@dataclass
class Launch:
    command: Command  # its words are vLLM's arguments
    entry: str = "serve"
    python: str | None = None
    service: Json | None = None  # its container, as a compose file describes one
    left_out: list[tuple[str, str]] = field(default_factory=list)
    config: str = ""  # the text of vLLM's own YAML, where that is the whole source


def in_script(text: str, start: Command, reading: Reading) -> Iterator[Launch]:
    with reading.nested():
        for command in shell.commands(text, start, reading):
            found, name = in_command(command, reading), command.words[0].rpartition("/")[2]
            yield from found
            if re.match(r"--?[a-z]", command.words[0]):
                reading.leave(f"Line {command.line}", said("broken"))
            elif command.reached and not found:  # anything but a plain name could be a key
                plain = re.fullmatch(r"[a-z_.-]{1,30}[\d.]{0,4}", name)
                reading.others.add(name if plain else f"line {command.line}")


def in_command(command: Command, reading: Reading) -> list[Launch]:
    """The launches in one command, looking past the programs that only start another."""
    env, words, python, found = dict(command.env), command.words, None, []
    names = [word.rpartition("/")[2] for word in words[:MAX_WRAPPER_WORDS]]
    for at, (word, name) in enumerate(zip(words, names, strict=False)):
        rest = replace(command, words=words[at + 1 :], env=env)
        if re.fullmatch(r"/[^\0]*/python[\d.]*", word):
            python = word
        if start := START.match(" ".join([name, *rest.words[:2], ""])):
            beside = f"{word.rpartition('/')[0]}/python3"
            python = beside if word.startswith("/") and os.path.isfile(beside) else python  # noqa: PTH113
            rest.words = rest.words[start[0].count(" ") - 1 :]
            found = [Launch(rest, "api_server" if start[1] else "serve", python)]
        elif name in TABLES["dockers"]:
            found = _in_docker(rest, reading)
        elif name in (*TABLES["shells"], "eval") or rest.path(word) in reading.written:
            found = _in_shell(word, rest, reading)
        elif assigned := ASSIGNMENT.fullmatch(word):
            env[assigned[1]] = assigned[2]
            reading.remember(*assigned.groups())
            continue
        elif at or name in WRAPPERS or name.startswith(("python", "\0")):
            if words[at - 1] == "-u":
                env.pop(word, None)
            continue
        for launch in found:
            launch.left_out += [(n, said("wrapper")) for n in names[:at] if n in TABLES["wrappers"]]
        break
    return found


def _in_shell(program: str, command: Command, reading: Reading) -> list[Launch]:
    """The launches in `bash -c TEXT`, a heredoc, or a script that the source itself writes."""
    words, text, arguments = [program, *command.words], command.stdin, []
    for at, word in enumerate(words):
        if re.fullmatch("-[a-z]*c[a-z]*", word) and words[at + 1 :]:
            text, arguments = words[at + 1], words[at + 3 :]
            break
        if command.path(word) in reading.written:
            text, arguments = reading.written[command.path(word)], words[at + 1 :]
            break
    text = " ".join(command.words) if program == "eval" else text
    found = list(in_script(text, replace(command, words=arguments), reading))
    for launch in found:
        launch.command.line = command.line
    return found


def _in_docker(command: Command, reading: Reading) -> list[Launch]:
    """Describe `docker run` or `docker exec` as a compose file would, and look into that."""
    words = iter(command.words[command.words[:1] == ["container"] :])
    service: Json = {}
    if (verb := next(words, "")) not in ("run", "exec", "create"):
        return []
    names_its_image = any(IMAGE.match(word[:300]) for word in command.words)
    for word in words:
        if UNKNOWN.fullmatch(word) and names_its_image:
            reading.leave("An option of docker", str(why_unknown(word)))
        elif not word.startswith("-"):
            service |= {"image": "" if verb == "exec" else word, "command": list(words)}
        else:
            short = re.fullmatch(r"-[Pdiqt]*([A-Za-z])=?(.*)", word, re.DOTALL)
            option, _, value = (f"-{short[1]}", "", short[2]) if short else word.partition("=")
            if not (value or word.endswith("=") or option in TABLES["docker_switches"]):
                value = next(words, "")
            service.setdefault(TABLES["docker_options"].get(option, option), []).append(value)
    return in_service(service, command, reading)


def in_compose(compose: Json, start: Command, reading: Reading) -> Iterator[Launch]:
    """The launches of a compose file, with the variables of the .env beside it."""
    env = _env_file(start.path(".env"), reading) if Path(start.folder, ".env").is_file() else {}
    variables = {name: [value] for name, value in (env | start.env).items()}
    variables |= {"PWD": [start.folder], "@": []}
    for name in files.section(compose, "services"):
        service = files.map_text(
            files.section(compose, "services", name),
            lambda text: whole(Scanner(text, variables, reading).until("", "compose")),
        )
        found = in_service(service, replace(start, env=env | start.env), reading)
        reading.others |= set() if found else {f"the service {name}"}
        yield from found


def _env_file(path: str, reading: Reading) -> dict[str, str]:
    lines = (line.strip().removeprefix("export ") for line in reading.text_of(path).splitlines())
    value = r"""([A-Za-z_]\w*) *= *(?:"(.*)"|'(.*)'|(.*?))(?: #.*)?"""
    pairs = [found.groups("") for line in lines if (found := re.fullmatch(value, line))]
    env = {name: "".join(forms) for name, *forms in pairs}
    for pair in env.items():
        reading.remember(*pair)
    return env


def listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]


def in_service(service: Json, outside: Command, reading: Reading) -> list[Launch]:
    """The launches in a container. Of the variables outside it, it gets only those it names."""
    env, left_out = dict[str, str](), []
    for entry in listed(service.get("env_file")):
        name = str(files.section(entry).get("path", entry))
        try:
            env |= _env_file(outside.path(name), reading)
        except BadInput as error:
            left_out.append((f"The variables in {name}", str(error).rstrip(".")))
    given = service.get("environment")
    if isinstance(given, dict):
        given = [name if value is None else f"{name}={value}" for name, value in given.items()]
    for name, equals, value in (str(entry).partition("=") for entry in listed(given)):
        env[name] = value if equals else outside.env.get(name, unknown("unset", name))
        reading.remember(name, env[name])
    entrypoint = list(filter(None, _words(service.get("entrypoint"))))
    words = _words(service.get("command"))
    folder = str([*listed(service.get("working_dir")), ""][0])
    inside = replace(outside, words=entrypoint + words, env=env, folder=folder, unexported=[])
    found = in_command(inside, reading)
    of_vllm = OF_VLLM.search(" ".join([str(service.get("image")), *inside.words]))
    if not found and of_vllm and ARGUMENTS.match(" ".join(words)):
        found = [Launch(replace(inside, words=words))]  # vLLM's own images run `vllm serve`
        left_out += [(f"The entrypoint {name}", said("entrypoint")) for name in entrypoint[:1]]
    for launch in found:
        launch.service, launch.python = service | {"folder": outside.folder}, None
        launch.left_out += left_out
    return found


def _words(given: object) -> list[str]:
    if not isinstance(given, str):
        return [str(word) for word in listed(given)]
    with contextlib.suppress(ValueError):
        return [word for word in shlex.split(given.replace("\\\n", " ")) if word.strip()]
    raise BadInput("A service's command or entrypoint opens a quote that nothing ends.")
