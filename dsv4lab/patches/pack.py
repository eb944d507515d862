"""An overlay pack: whole replacement files, laid out like the MI300X study's repository."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.base.typed import values
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.patches import Install, defects, images, parse_version, tables
from dsv4lab.patches.defects import Defect
from dsv4lab.profile import flags
from dsv4lab.profile.schema import Engine

MAX_FILE_BYTES = 256 << 20
COMPOSE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
IN_PACKAGES = re.compile(r"/.*?/(?:site|dist)-packages/(.+)")
KNOWN = files.data_beside(__file__, "pack.yaml")
IMAGES = images.BY_DIGEST
OWN_FLAGS = ("host", "port", "served-model-name")  # the workbench sets these


@dataclass
class Pack:
    files: dict[str, bytes] = field(default_factory=dict)  # by path in the overlay
    variables: dict[str, str] = field(default_factory=dict)  # each names one of those paths
    warnings: list[Sentence] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)  # its other variables, which are not applied
    flags: dict[str, str] = field(default_factory=dict)  # likewise; a switch has no text
    mends: list[str] = field(default_factory=list)  # patches that its files are known to hold
    defects: dict[str, Defect] = field(default_factory=dict)  # by path, those that it is known for
    doubts: dict[str, Sentence] = field(default_factory=dict)  # by path, those that it may have


def read(
    folder: Path, install: Install, gpu: str | None, units: int | None, made_for: str | None = None
) -> Pack:
    """The pack's files, once it has been checked against this vLLM, GPU and its compute units."""
    if not folder.is_dir():
        raise BadInput(f"The overlay pack {folder} is not a folder.")
    verified = _verified(folder)
    service = _service(folder)
    _check_version(str(service.get("image")), made_for, install)
    variables, mounts = _variables(service), list(_mounts(service))
    named = {path: name for name, path in variables.items()}
    pack, scripts = Pack(flags=_flags(service)), []
    unfit_tables = []
    for source, target in mounts:
        inside = IN_PACKAGES.fullmatch(target)
        if not inside and not target.endswith(".csv"):
            if (folder / source).is_file():  # and not a folder for caches or dumps
                scripts.append(PurePosixPath(source).name)
            continue
        path = inside[1] if inside else f"tuning/{PurePosixPath(target).name}"
        package = path.partition("/")[0]
        if ".." in target.split("/") or "/" not in path or not package.isidentifier():
            raise BadInput(f"The pack's target {target} is not inside a package.")
        content = verified.get(_inside(folder, source))
        if content is None:
            raise BadInput(f"The pack mounts {source}, which its SHA256SUMS does not list.")
        if path.endswith(".csv"):
            what, text = f"The pack's table {source}", content.decode("utf-8-sig", "replace")
            rows = tables.parse(text, what)
            if unfit := _for_another_gpu(rows, source, gpu, units):
                pack.warnings.append(unfit)
                unfit_tables.append(target)
                continue
            pack.warnings += tables.check(rows, what, gpu, units)
        if inside and not install.unseen and not install.root(package):
            pack.warnings.append(
                say(
                    "The pack's {file} is left out, because {package} is not installed.",
                    file=source,
                    package=package,
                )
            )
            continue
        pack.files[path] = content
        if target in named:
            pack.variables[named[target]] = path
    if not pack.files and not unfit_tables:
        raise BadInput(f"The compose file of {folder} mounts no file of an installed package.")
    if scripts:
        pack.warnings.append(
            say(
                "The pack's own start-up is not run, so what these change is not applied: {names}.",
                names=", ".join(scripts),
            )
        )
    mounted = {(folder / source).resolve() for source, _ in mounts}
    homes = {path.parent for path in mounted} - {folder.resolve()}
    spare = [p for p in verified if p.parent in homes and p.suffix in (".py", ".csv")]
    if spare := [path for path in spare if path not in mounted]:
        pack.warnings.append(
            say(
                "The pack's compose file does not mount these, so they are not applied: {names}.",
                names=", ".join(path.name for path in spare),
            )
        )
    tables_named = {*pack.variables, *(named.get(target) for target in unfit_tables)}
    pack.env = {k: v for k, v in variables.items() if k not in tables_named}
    pack.warnings = list(dict.fromkeys(pack.warnings))
    _recognise(pack)
    return pack


def _for_another_gpu(
    rows: list[tables.Row], file: str, gpu: str | None, units: int | None
) -> Sentence | None:
    """The warning for a sound table that has no row for this GPU."""
    tuned = sorted({row["cu_num"] for row in rows if row.get("cu_num")})
    if not tuned or tables.for_gpu(rows, gpu, units):
        return None
    return say(
        "The pack's table {file} is left out: it is tuned for another GPU, with {units} "
        "compute units. That costs only speed. Notebook 09d tunes tables for this GPU.",
        file=PurePosixPath(file).name,
        units=", ".join(tuned),
    )


def unlike(pack: Pack, engine: Engine) -> list[Sentence]:
    """Warnings that name the pack's variables and flags where the profile has other ones."""

    def differs(flag: str, value: str) -> bool:
        given = engine.flags.get(flag, flags.at(engine.flags, flag))
        if not value:
            return engine.flags.get(flag.removeprefix("no-")) != (not flag.startswith("no-"))
        return value.replace(" ", "") not in (str(given), json.dumps(given, separators=(",", ":")))

    env = privacy.mask_variables({k: v for k, v in pack.env.items() if engine.env.get(k) != v})
    variables = [f"{name}={value}" for name, value in env.items()]
    others = [f"--{name}" for name, value in pack.flags.items() if differs(name, value)]
    differing = {"engine.env": variables, "engine.flags": others}
    return [
        say(
            "The pack's compose file has other settings than {key}, and they are not applied: "
            "{names}.",
            key=key,
            names=", ".join(names),
        )
        for key, names in differing.items()
        if names
    ]


def _flags(service: Json) -> dict[str, str]:
    command = service.get("command") or []
    found: dict[str, str] = {}
    for word in map(str, command if isinstance(command, list) else str(command).split()):
        if re.match("--?[A-Za-z]", word):
            name, _, value = word.partition("=")
            found[flags.spelt(name)] = value
        elif found:
            found[next(reversed(found))] += word
    return {name: value for name, value in found.items() if name not in OWN_FLAGS}


def _inside(folder: Path, name: str) -> Path:
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise BadInput(f"The pack's path {name} leaves the pack.")
    return path


def _verified(folder: Path) -> dict[Path, bytes]:
    """The content of each file in SHA256SUMS. It is read once, so it cannot change unchecked."""
    found, wrong = {}, []
    lines = files.read_text(_inside(folder, "SHA256SUMS"), 1 << 20).splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        if not (entry := re.fullmatch(r"([0-9a-fA-F]{64})\s+\*?([^\0]+)", line)):
            raise BadInput(f"The pack's SHA256SUMS, line {number}, is not a checksum and a name.")
        path = _inside(folder, entry[2])
        if not path.is_file():
            wrong.append(f"{entry[2]} is missing")
        elif path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"The pack's {entry[2]} is over the limit of {MAX_FILE_BYTES:,} bytes.")
        elif hashlib.sha256(content := path.read_bytes()).hexdigest() != entry[1].lower():
            wrong.append(f"{entry[2]} differs")
        else:
            found[path] = content
    if wrong:
        raise BadInput(f"The pack does not match its SHA256SUMS: {'; '.join(wrong[:10])}.")
    return found


def contents(folder: Path) -> dict[Path, bytes]:
    """The files that make up a pack, by their paths within it."""
    own = [_inside(folder, name) for name in ("SHA256SUMS", *COMPOSE_NAMES, "LICENSE", "NOTICE")]
    found = _verified(folder) | {path: path.read_bytes() for path in own if path.is_file()}
    return {path.relative_to(folder.resolve()): content for path, content in found.items()}


def _service(folder: Path) -> Json:
    name = next((name for name in COMPOSE_NAMES if (folder / name).exists()), COMPOSE_NAMES[0])
    text = files.read_text(_inside(folder, name), values.MAX_BYTES)
    compose = values.parse(text, name, foreign=True)
    if service := files.section(compose, "services", "inference"):
        return service
    raise BadInput(f"The pack's {name} has no service named inference.")


def image_packages(image: str) -> dict[str, str]:
    """The versions that an image's digest or tag tells."""
    return images.packages(image)


def image_version(image: str) -> str | None:
    return image_packages(image).get("vllm")


def _check_version(image: str, made_for: str | None, install: Install) -> None:
    version = image_version(image) or made_for
    if version is None:
        raise BadInput(
            f"The pack is made for the image {image}, whose vLLM version is not known. "
            "State it with patches.pack_version (--pack-version)."
        )
    if parse_version(version).public != install.version.public:
        raise BadInput(
            f"The pack is made for vLLM {version}, and this is {install.version}. Its files "
            "replace whole modules, so they fit that one version only."
        )


def _variables(service: Json) -> dict[str, str]:
    given = service.get("environment") or {}
    if isinstance(given, dict):
        return {str(name): str(value) for name, value in given.items()}
    return dict(str(entry).partition("=")[::2] for entry in given)


def _mounts(service: Json) -> Iterator[tuple[str, str]]:
    for volume in service.get("volumes") or ():
        if isinstance(volume, dict):
            yield str(volume.get("source")), str(volume.get("target"))
        elif len(parts := str(volume).split(":")) > 1:
            yield parts[0], parts[1]


def _recognise(pack: Pack) -> None:
    """Note what pack.yaml knows of the pack's files, by their checksums."""
    digests = {path: hashlib.sha256(content).hexdigest() for path, content in pack.files.items()}
    for id, known in KNOWN["mends"].items():
        if all(digests.get(path, "").startswith(start) for path, start in known.items()):
            pack.mends.append(id)
    for path, known in KNOWN["defects"].items():
        if path not in digests or digests[path].startswith(known["mended"]):
            continue
        name, commit, fork = PurePosixPath(path).name, known["commit"], KNOWN["fork"]
        if digests[path].startswith(known["first"]):
            pack.defects[path] = defects.in_pack(name, known["defect"], commit, fork)
        defect = say(known["defect"])
        pack.doubts[path] = say(
            "ANSWERS MAY BE WRONG: check that the pack's {file} has commit {commit} of "
            "{fork}. In the first release {defect}.",
            file=name,
            defect=defect,
            commit=commit,
            fork=fork,
        )
