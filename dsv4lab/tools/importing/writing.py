"""Turns one launch into the text of a profile."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.base.typed import values
from dsv4lab.profile import flags
from dsv4lab.profile.fields import PINNED_IMAGE
from dsv4lab.profile.flags import FLAG_PARSERS
from dsv4lab.profile.schema import Engine
from dsv4lab.tools.importing import arguments
from dsv4lab.tools.importing.launches import Launch
from dsv4lab.tools.importing.places import Places
from dsv4lab.tools.importing.reading import TABLES, Reading, said, unknown, why_unknown

NO_MODEL = "/path/to/the/model"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
ENGINE_VARIABLE = re.compile(r"(VLLM|AITER|HSA|NCCL|PYTORCH)_.*|.*_VISIBLE_DEVICES")
ALTERED = re.compile("[\u00a0\u3000\u200b\u2018\u201c\x85\u2028\u2029]")  # unless escaped
READ = {"image", "command", "folder", *TABLES["docker_options"].values()}


class _Dumper(yaml.SafeDumper):
    """Quotes the text that a profile would take for a number, a boolean or null."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        typed = data in values.NULLS or values.infer(values.Bare(data)) != data
        return self.represent_scalar("tag:yaml.org,2002:str", data, "'" if typed else None)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def as_yaml(data: Json) -> str:
    plain = json.loads(text := json.dumps(data, ensure_ascii=False))
    readable = not ALTERED.search(text)
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=readable, width=1000)


def settings(launch: Launch, reading: Reading) -> Json:
    """The settings that start the same server. They extend nothing and read no variable."""
    places, groups = Places(launch, reading), arguments.grouped(launch.command.words, reading)
    named = [taken[0] for flag, taken in groups if flag == "--config" and taken]
    if config := places.config(named[0]) if named else launch.config:
        groups = [*arguments.of_config(config, reading), *groups]  # the command's own flags win
    given = arguments.read(groups, reading)
    image = str((launch.service or {}).get("image"))
    pinned = bool(re.fullmatch(PINNED_IMAGE, image))
    data: Json = {"model": _model(given, places, reading)}
    data["engine"] = _engine(given, places, pinned, reading)
    data |= {"stack": {"image": image}} if pinned else {}
    _report(places, data["engine"], reading)
    limit = Engine(flags=data["engine"]["flags"]).max_model_len or math.inf
    lengths = [n for n in TABLES["experiments"]["needle"]["lengths"] if n <= limit]
    is_v4 = bool(re.search("deepseek.?v4", json.dumps(data), re.IGNORECASE))
    data |= TABLES["experiments"] | {"canary": {"enabled": is_v4}, "needle": {"lengths": lengths}}
    return data | ({"gates": {"warmup_tokens": 128}} if limit < 1024 else {})


def _engine(given: Json, places: Places, pinned: bool, reading: Reading) -> Json:
    launch, port = places.launch, places.port(_first(given.pop("port", None)) or "8000")
    engine: Json = {"launcher": "compose"} if pinned else {}
    engine |= {"python": launch.python} if launch.python else {}
    number = values.count(port) if _valid("--port", {"port": port}, reading) else 8000
    engine |= {"entry": launch.entry, "port": number, "flags": {}, "env": {}, **TABLES["timeouts"]}
    host = _first(given.pop("host", None)) or "every address"
    if host not in ("127.0.0.1", "localhost"):
        reading.leave("--host", said("host", host=host))
    for name, taken in given.items():
        value = _without_keys(f"--{name}", _typed(name, taken), reading)
        value = files.map_text(value, lambda text: places.carried(text, pinned))
        if isinstance(value, dict) and not _reads_back(value):
            value = json.dumps(value)
        if value is not None and _valid(f"--{name}", {"flags": {name: value}}, reading):
            engine["flags"][name] = value
    for name, value in launch.command.env.items():
        if privacy.is_secret(name) or reading.holds_a_key(name, value):
            reading.leave(name, said("key"))
        elif why := why_unknown(name + value):
            reading.leave(name, why)
        elif _valid(name, {"env": {name: value}}, reading):
            engine["env"][name] = places.carried(value, pinned)
    return engine


def _first(taken: object) -> str | None:
    return str(taken[0]) if isinstance(taken, list) else None


def _model(given: Json, places: Places, reading: Reading) -> Json:
    launch, named = places.launch, _first(given.pop("model", None)) or ""
    names = given.pop("served-model-name", None)
    if isinstance(names, list) and names[1:]:
        reading.leave("The later names of --served-model-name", said("one_name"))
    path, here = places.on_host(named), Path(launch.command.folder, named)
    is_here = launch.service is None and os.path.isdir(here)  # noqa: PTH112
    on_a_hub = path == named and HUB_ID.fullmatch(named) and not is_here
    path = str(here) if path == named and not on_a_hub else path
    why = why_unknown(path.replace("$", unknown("form")))  # a profile would fill that in
    why = said("key") if not why and reading.holds_a_key("model", named) else why
    if why or not named:
        reading.leave("The model", said("model", why=why or "the source names none"))
        model, named = {"dir": NO_MODEL}, ""
    elif on_a_hub:
        scope = launch.command.env.get("VLLM_USE_MODELSCOPE", "").lower() in ("true", "1")
        model = {"source": "modelscope" if scope else "huggingface", "id": named}
        model |= {"revision": revision} if (revision := _first(given.get("revision"))) else {}
        reading.notes.append(said("download", id=named))
    else:
        model = {"dir": path}
        if launch.service is not None and not places.mounted(named):
            reading.notes.append(said("inside", path=path))
    served = _without_keys("--served-model-name", _first(names) or named, reading)
    return model | ({"served_name": served} if served else {}) | {"from_variables": False}


def _typed(name: str, taken: Any) -> Any:
    """A flag's words as a profile holds them. A number is text unless it reads back the same."""
    if not isinstance(taken, list):
        return taken
    if len(taken) > 1:
        return [int(word) if re.fullmatch(r"[1-9][0-9]{0,15}", word) else word for word in taken]
    text = taken[0]
    if name in FLAG_PARSERS:
        return values.infer(values.Bare(str(flags.number(text.strip())).lower()))
    value = flags.decoded(text)
    is_number = re.fullmatch(r"-?\d[\d.]{0,15}", text) and str(value) == text
    return value if is_number or (isinstance(value, dict) and name != "lora-modules") else text


def _reads_back(mapping: Json) -> bool:
    """Whether a profile keeps this mapping as it is. It strips keys, and retypes a few numbers."""
    read = json.dumps(values.infer(values.parse(as_yaml(mapping), "A flag's JSON")))
    stripped = json.loads(read, object_hook=lambda each: {k.strip(): v for k, v in each.items()})
    return json.dumps(stripped) == json.dumps(mapping)


def _without_keys(name: str, value: Any, reading: Reading) -> Any:
    """A value without its keys. None where it is one."""
    if isinstance(value, dict):
        kept = {k: _without_keys(f"{name}.{k}", v, reading) for k, v in value.items()}
        return {key: item for key, item in kept.items() if item is not None or value[key] is None}
    if reading.holds_a_key(name.rpartition(".")[2], value):
        reading.leave(name, said("key"))
        return None
    return value


def _valid(what: str, engine: Json, reading: Reading) -> bool:
    try:
        Engine.model_validate(engine)
    except ValidationError as error:
        reading.leave(what, error.errors()[0]["msg"].removeprefix("Value error, "))
        return False
    return True


def _report(places: Places, engine: Json, reading: Reading) -> None:
    """Say what else the profile does not do."""
    launch = places.launch
    for what, why in launch.left_out:
        reading.leave(what, why)
    for name in filter(ENGINE_VARIABLE.fullmatch, launch.command.unexported):
        reading.leave(name, said("unexported"))
    service, own = launch.service or {}, engine["flags"]
    if service.get("image") and "launcher" not in engine:
        reading.leave(f"The image {service['image']}", said("image"))
    if places.mounts:
        names = ", ".join(Path(target).name for target in places.mounts)
        reading.leave(f"The mounts of {names}", said("mounts"))
    if options := ", ".join(key for key in service if key not in READ):
        reading.leave(f"The container's {options}", said("options"))
    drafter = files.section(own, "speculative-config").get("model")
    for other in map(str, (own.get("tokenizer"), own.get("spec-model"), drafter)):
        if "/" in other and HUB_ID.fullmatch(other):
            reading.notes.append(said("offline", id=other))
