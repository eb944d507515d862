"""An overlay pack: whole replacement files, laid out like the MI300X study's repository.

Its compose file mounts each file over an installed one, or names it in a variable:

    ./patches/moe.py:/usr/local/lib/python3.12/dist-packages/vllm/moe.py   becomes vllm/moe.py
    ./tuning/gemm.csv:/opt/tables/gemm.csv                                 becomes tuning/gemm.csv
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Sentence, say
from dsv4lab.errors import BadInput
from dsv4lab.patches import Install, defects, images, pack_folder, parse_version, study_pack, tables
from dsv4lab.patches.defects import Defect
from dsv4lab.patches.pack_folder import Mount
from dsv4lab.profile.flags import at

IN_PACKAGES = re.compile(r"/.*?/(?:site|dist)-packages/(.+)")


@dataclass
class Pack:
    """A pack, as far as it fits one vLLM and GPU."""

    files: dict[str, bytes] = field(default_factory=dict)  # by path in the overlay
    variables: dict[str, str] = field(default_factory=dict)  # each names one of those paths
    warnings: list[Sentence] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)  # its other variables, which are not applied
    flags: dict[str, str] = field(default_factory=dict)  # nor are its flags
    mends: list[str] = field(default_factory=list)  # patches that its files are known to hold
    defects: dict[str, Defect] = field(default_factory=dict)  # by path, those that it is known for
    doubts: dict[str, Sentence] = field(default_factory=dict)  # by path, those that it may have


def read(
    folder: Path, install: Install, gpu: str | None, units: int | None, made_for: str | None = None
) -> Pack:
    """The pack's files, once it has been checked against this vLLM, GPU and its compute units."""
    if not folder.is_dir():
        raise BadInput(f"The overlay pack {folder} is not a folder.")
    verified = pack_folder.verified(folder)
    service = pack_folder.service(folder)
    _require_version(service.image, made_for, install)

    pack = Pack(env=dict(service.variables), flags=service.flags)
    variable_of = {target: name for name, target in service.variables.items()}
    has_a_foreign_table = False
    for mount in filter(_is_for_the_overlay, service.mounts):
        path = _path_in_overlay(mount)
        variable = variable_of.get(mount.target, "")
        content = verified.get(pack_folder.inside(folder, mount.source))
        if content is None:
            raise BadInput(f"The pack mounts {mount.source}, which its SHA256SUMS does not list.")
        if path.endswith(".csv") and not _table_fits(pack, mount, content, gpu, units):
            has_a_foreign_table = True
            pack.env.pop(variable, None)
        elif _has_a_place(pack, mount, path, install):
            pack.files[path] = content
            if variable:
                pack.variables[variable] = path
                pack.env.pop(variable, None)
    if not pack.files and not has_a_foreign_table:
        raise BadInput(f"The compose file of {folder} mounts no file of an installed package.")

    _warn_of_scripts(pack, folder, service.mounts)
    _warn_of_unmounted_files(pack, folder, service.mounts, list(verified))
    pack.warnings = list(dict.fromkeys(pack.warnings))
    _recognise_the_studys_files(pack)
    return pack


def _require_version(image: str, made_for: str | None, install: Install) -> None:
    version = images.packages(image).get("vllm") or made_for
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


def _is_for_the_overlay(mount: Mount) -> bool:
    """Whether it is a package's file or a table. The other mounts are scripts and folders."""
    return bool(IN_PACKAGES.fullmatch(mount.target)) or mount.target.endswith(".csv")


def _path_in_overlay(mount: Mount) -> str:
    in_packages = IN_PACKAGES.fullmatch(mount.target)
    path = in_packages[1] if in_packages else f"tuning/{PurePosixPath(mount.target).name}"
    package, slash, _ = path.partition("/")
    if ".." in mount.target.split("/") or not slash or not package.isidentifier():
        raise BadInput(f"The pack's target {mount.target} is not inside a package.")
    return path


def _table_fits(pack: Pack, mount: Mount, data: bytes, gpu: str | None, units: int | None) -> bool:
    """Whether a table has a row for this GPU. If it has not, the pack gets a warning."""
    label = f"The pack's table {mount.source}"
    rows = tables.parse(files.as_text(data), label)
    tuned_for = sorted({row["cu_num"] for row in rows if row.get("cu_num")})
    if tuned_for and not tables.for_gpu(rows, gpu, units):
        pack.warnings.append(
            say(
                "The pack's table {file} is left out: it is tuned for another GPU, with {units} "
                "compute units. That costs only speed. Notebook 09d tunes tables for this GPU.",
                file=PurePosixPath(mount.source).name,
                units=", ".join(tuned_for),
            )
        )
        return False
    pack.warnings += tables.check(rows, label, gpu, units)
    return True


def _has_a_place(pack: Pack, mount: Mount, path: str, install: Install) -> bool:
    """Whether the file's package is installed. If it is not, the pack gets a warning."""
    package = path.partition("/")[0]
    if not IN_PACKAGES.fullmatch(mount.target) or install.unseen or install.root(package):
        return True
    pack.warnings.append(
        say(
            "The pack's {file} is left out, because {package} is not installed.",
            file=mount.source,
            package=package,
        )
    )
    return False


def _warn_of_scripts(pack: Pack, folder: Path, mounts: list[Mount]) -> None:
    others = [mount.source for mount in mounts if not _is_for_the_overlay(mount)]
    if scripts := [source for source in others if (folder / source).is_file()]:
        pack.warnings.append(
            say(
                "The pack's own start-up is not run, so what these change is not applied: {names}.",
                names=", ".join(PurePosixPath(script).name for script in scripts),
            )
        )


def _warn_of_unmounted_files(
    pack: Pack, folder: Path, mounts: list[Mount], listed: list[Path]
) -> None:
    """Name the code and tables that lie beside mounted files, and are not mounted themselves."""
    mounted = {(folder / mount.source).resolve() for mount in mounts}
    subfolders = {path.parent for path in mounted} - {folder.resolve()}
    beside = [path for path in listed if path.parent in subfolders and path not in mounted]
    if names := [path.name for path in beside if path.suffix in (".py", ".csv")]:
        pack.warnings.append(
            say(
                "The pack's compose file does not mount these, so they are not applied: {names}.",
                names=", ".join(names),
            )
        )


def _recognise_the_studys_files(pack: Pack) -> None:
    """Note the fixes and the defects that study_pack.py knows by their checksums."""
    checksums = {path: hashlib.sha256(content).hexdigest() for path, content in pack.files.items()}
    for id, holders in study_pack.MENDS.items():
        if all(checksums.get(path, "").startswith(start) for path, start in holders.items()):
            pack.mends.append(id)
    for path, first in study_pack.DEFECTS.items():
        if path not in checksums or checksums[path].startswith(first.mended_checksum):
            continue
        name = PurePosixPath(path).name
        if checksums[path].startswith(first.checksum):
            pack.defects[path] = defects.in_pack(name, first.defect, first.commit, study_pack.FORK)
        pack.doubts[path] = say(
            "ANSWERS MAY BE WRONG: check that the pack's {file} has commit {commit} of "
            "{fork}. In the first release {defect}.",
            file=name,
            defect=first.defect,
            commit=first.commit,
            fork=study_pack.FORK,
        )


def warn_of_other_settings(pack: Pack, flags: Json, env: Mapping[str, str]) -> None:
    """Name the pack's variables and flags where the engine is started with other ones."""
    variables = {name: value for name, value in pack.env.items() if env.get(name) != value}
    other_variables = [f"{k}={v}" for k, v in privacy.mask_variables(variables).items()]
    other_flags = [f"--{k}" for k, v in pack.flags.items() if not _has_flag(flags, k, v)]
    for key, names in (("engine.env", other_variables), ("engine.flags", other_flags)):
        if names:
            pack.warnings.append(
                say(
                    "The pack's compose file has other settings than {key}, and they are not "
                    "applied: {names}.",
                    key=key,
                    names=", ".join(names),
                )
            )


def _has_flag(flags: Json, name: str, text: str) -> bool:
    """Whether a profile's flags say the same as `--name text` on a command line."""
    if not text:
        is_switched_on = not name.startswith("no-")
        return bool(flags.get(name.removeprefix("no-")) == is_switched_on)
    value = flags.get(name, at(flags, name))
    return text.replace(" ", "") in (str(value), json.dumps(value, separators=(",", ":")))
