"""Reads vLLM's arguments and its --config file as its own parser does."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from dsv4lab.base.files import Json
from dsv4lab.base.typed import pasting, values
from dsv4lab.errors import BadInput
from dsv4lab.profile import flags
from dsv4lab.profile.flags import SWITCHES
from dsv4lab.tools.importing.reading import TABLES, UNKNOWN, Reading, said, unknown, why_unknown

Group = tuple[str, list[str]]  # a flag as typed, and its values. Words of no flag have no name


def long_name(flag: str) -> str:
    """The name of a flag, which may be short, dotted or cut off, as --tensor-parallel is."""
    name = flags.spelt(flag).partition(".")[0]
    whole = [each for each in TABLES["spelt_out"] if each.startswith(name)]
    return whole[0] if len(whole) == 1 else name


def is_switch(name: str) -> bool:
    by_name = name.startswith("no-") or SWITCHES.fullmatch(name) or name in TABLES["switches"]
    return bool(by_name) and name not in TABLES["not_switches"]


def grouped(words: list[str], reading: Reading) -> list[Group]:
    values.check(words, "The command")
    groups: list[Group] = [("", [])]
    for word in words:
        word = re.sub(r"^-O(?=\d)", "-O=", re.sub("^[\u2013\u2014]-?(?=[a-z])", "--", word))
        word = unknown("placeholder") if word == "..." else word
        flag, taken = groups[-1]
        if word.startswith("--config="):
            reading.leave("--config", said("config_equals"))
        elif re.match(r"--?[A-Za-z\0][^\s=]*(=|\Z)", word) and (taken or "." not in flag):
            flag, equals, value = word.partition("=")
            groups += [(flag, [value]), ("", [])] if equals else [(flag, [])]
        elif groups == [("", [])] and not UNKNOWN.fullmatch(word):
            groups = [("--model", [word])]
        elif _takes(flag, taken, word):
            taken.append(word)
        else:
            groups.append(("", [word]))
    return groups


def _takes(flag: str, taken: list[str], word: str) -> bool:
    """Whether the word is one more value of the flag. A flag that is not known may take a list."""
    name = long_name(flag)
    if not taken:  # vLLM refuses `--switch true`, but its meaning is clear
        return not is_switch(name) or word.lower() in ("true", "false")
    is_list = name in ("served-model-name", "api-key") or name not in TABLES["spelt_out"]
    return is_list and not (is_switch(name) or "." in flag or UNKNOWN.fullmatch(word))


def of_config(text: str, reading: Reading) -> Iterator[Group]:
    """The flags that a config file stands for. Its values get YAML's own types, as in vLLM."""
    text, origin = UNKNOWN.sub(r"__unknown_\1_\2__", text), "vLLM's config"  # YAML allows no NUL
    if not isinstance(values.parse(text, origin, foreign=True), dict):
        raise BadInput(f"{origin} must hold flags as 'name: value' lines.")
    try:
        config = json.loads(json.dumps(yaml.safe_load(pasting.tidy(text)), default=str))
    except (yaml.YAMLError, ValueError, TypeError):
        raise BadInput(f"{origin} has a tag or a value that vLLM could not read.") from None
    for key, value in config.items():
        name = long_name(key)
        if isinstance(value, bool) and "." in key:
            yield f"--{key}", [json.dumps(value)]
        elif value is False and is_switch(name) and name not in TABLES["one_way"]:
            reading.notes.append(said("config_false", flag=name))
            yield f"--no-{name}", []
        elif value is not False and value != []:
            items = [] if value is True else value if isinstance(value, list) else [value]
            texts = [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
            yield f"--{key}", [re.sub(r"__unknown_(.+?)_(\w*?)__", "\0\\1:\\2\0", t) for t in texts]


def read(groups: list[Group], reading: Reading) -> Json:
    """Each flag's value: a boolean, a list of words or a mapping. The model is under `model`."""
    given: Json = {}
    dotted: dict[str, Json] = {}
    loose: list[str] = []
    for flag, taken in groups:
        name, (typed, *keys) = long_name(flag), flag.split(".")
        base = re.sub("^(no-)+", "", name)
        if not flag:
            loose += taken
        elif name in flags.SECRET_FLAGS:
            reading.remember(name, *taken)
            reading.leave(f"--{name}", said("key"))
        elif (why := why_unknown(flag + "".join(taken))) and name != "model":
            reading.leave(flag, why)
        elif keys and taken:
            values.check_key(flag)
            coerced = name in TABLES["typed_configs"] and "inductor" not in flag
            text = taken[0].lower() if coerced and taken[0] in ("True", "False") else taken[0]
            _put(dotted.setdefault(typed.replace("_", "-"), {}), keys, text)
        elif keys or (not taken and base in TABLES["spelt_out"] and not is_switch(base)):
            reading.leave(flag, "it has no value")
        elif not taken or is_switch(name):
            on = "".join(taken).lower() not in ("false", "0")
            given[base] = on == (name == base)
        elif name != "config":
            adds = name == "middleware" and isinstance(given.get(name), list)
            given[name] = given[name] + taken if adds else taken
    for typed, mapping in dotted.items():
        if (name := long_name(typed)) in given:
            reading.leave(f"The other --{name}", said("replaced"))
        given[name] = mapping
    # The model may come after a flag, as in `vllm serve --seed 1 MODEL`.
    after = [v for v in given.values() if isinstance(v, list) and v[1:] and "/" in v[-1]]
    if "model" not in given and (loose or after):
        given["model"] = [loose.pop(0) if loose else after[0].pop()]
    for word in loose:
        reading.leave("A word of the command", why_unknown(word) or said("stray"))
    return given


def _put(mapping: Json, keys: list[str], text: str) -> None:
    *outer, key = keys
    for name in outer:
        if not isinstance(mapping.get(name), dict):
            mapping[name] = {}
        mapping = mapping[name]
    value: Any = int(text) if re.fullmatch(r"\d{1,30}", text) else flags.decoded(text)
    if key.endswith("+"):
        key, value = key[:-1], text.split(",")
    if isinstance(value, list) and isinstance(mapping.get(key), list):
        value = mapping[key] + value
    both = isinstance(value, dict) and isinstance(mapping.get(key), dict)
    mapping[key] = values.merged(mapping[key], value) if both else value
