"""Reading text as people save it, and writing so that a crash leaves no half file."""

import codecs
import contextlib
import errno
import gc
import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml

from dsv4lab.errors import BadInput, Failed

Json = dict[str, Any]
T = TypeVar("T")
JSON_LIMIT_BYTES = 64 << 20
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
ASCII = bytes(range(128))
UTF8_WIDE = re.compile(rb"[\xe2-\xe9\xef][\x80-\xbf]{2}")  # Chinese, and the blocks of a bar
GBK_COMMON = re.compile(rb"[\xa1-\xa3\xb0-\xd7][\xa1-\xfe]")  # punctuation, and 3,755 characters


def expand(path: str | Path) -> Path:
    """The path with ~ expanded. A name such as ~models stays as it is, if no user has it."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def encoding_of(head: bytes) -> str:
    """The encoding that a file's first bytes point to."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    sample = head[:400]
    for name, high_bytes in (("utf-16-le", sample[1::2]), ("utf-16-be", sample[::2])):
        if len(sample) / 4 < high_bytes.count(0) > 0.9 * sample.count(0):
            return name
    return "utf-8-sig"


def as_gbk(data: bytes) -> str | None:
    """The text of bytes that are not UTF-8, if they read as Chinese in GBK or GB18030.

    Latin-1 and damaged UTF-8 often decode as GBK too, but into rare characters that stand alone.
    """
    high = len(data.translate(None, ASCII))
    if 3 * len(UTF8_WIDE.findall(data)) > 0.7 * high:
        return None
    common = 2 * len(GBK_COMMON.findall(data))
    with contextlib.suppress(UnicodeDecodeError):
        if common > high / 2 and re.search(rb"[\x81-\xfe]{4}", data):
            return data.decode("gb18030").removeprefix("\ufeff")
    return None


def as_text(data: bytes) -> str:
    """The text of bytes that a program wrote. What is not text becomes replacement marks."""
    return data.decode(encoding_of(data), errors="replace")


def read_text(path: Path, limit_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit_bytes:
        raise BadInput(f"{path} is over the limit of {limit_bytes:,} bytes.")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        text = as_gbk(data) or ""
        if not text:
            where = f"{path}, line {len(data[: error.start + 1].splitlines())}"
            raise BadInput(f"{where}: not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Json:
    try:
        value = json.loads(read_text(path, JSON_LIMIT_BYTES))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise BadInput(f"{path} must hold a JSON object.")
    return value


def read_as(validate: Callable[[Json], T], path: Path, complaint: str) -> T:
    """A JSON file that pydantic has checked. `complaint` follows its path in an error."""
    from pydantic import ValidationError

    try:
        return validate(read_json(path))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise BadInput(f"{path} {complaint}: see '{key}'.") from None


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which doubles the time that large files take to parse."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def data_beside(module_file: str, name: str) -> Any:
    """The content of a YAML file of the package that lies beside a module."""
    text = (Path(module_file).parent / name).read_text(encoding="utf-8")
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def section(data: Any, *keys: str) -> Json:
    """The mapping at these keys of JSON-like data. Empty if it is absent or is something else."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def map_text(
    data: Any, change: Callable[[str], Any], keep: Collection[str] = (), drop: Collection[str] = ()
) -> Any:
    """JSON-like data with each text changed. Keys in `keep` stay as they are, and `drop`'s go."""
    return map_named_text(data, lambda text, _: change(text), keep, drop)


def map_named_text(
    data: Any,
    change: Callable[[str, str], Any],
    keep: Collection[str] = (),
    drop: Collection[str] = (),
    name: str = "",
) -> Any:
    """Like `map_text`, and `change` also gets the key that each text stands under."""
    if isinstance(data, str):
        return change(data, name)
    if isinstance(data, dict):
        return {
            key: item if key in keep else map_named_text(item, change, keep, drop, str(key))
            for key, item in data.items()
            if key not in drop
        }
    if isinstance(data, list | tuple):  # long lists of floats are common, and are spared the calls
        return [
            v if type(v) is float else map_named_text(v, change, keep, drop, name) for v in data
        ]
    return data


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Raise Failed if the block meets a full or read-only disk. `path` is a file or a folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL + READ_ONLY:
            raise
        folder = path if os.path.isdir(path) else path.parent  # noqa: PTH112 (Path's can raise)
        cure = "Free some space" if error.errno in DISK_FULL else "Make the folder writable"
        raise Failed(
            f"Cannot write to {folder}: {error.strerror}. {cure}, or choose another folder."
        ) from None


def write(path: Path, content: str | bytes, durable: bool = False) -> None:
    """Replace `path` in one step. A link at `path` is replaced, never written through."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(data)
                if durable:  # or a power cut could leave the new name on an empty file
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def copy_into(source: Path, target: Path) -> None:
    """Copy a folder's files into another. Hidden ones, which may vouch for the rest, go last."""
    for path in sorted(source.rglob("*"), key=lambda path: path.name.startswith(".")):
        if path.is_file():
            write(target / path.relative_to(source), path.read_bytes())


def require_ours(folder: Path, marker: str | None, what: str, ignore: Collection[str] = ()) -> None:
    """Refuse to write `what`, such as "a report", into a folder that holds the user's files.

    A folder with the file `marker` is ours. Hidden files, and the names in `ignore`, do not count.
    With no marker the folder must be quite empty.
    """
    held = {path.name for path in folder.glob("[!.]*" if marker else "*")} - set(ignore)
    if not held and not folder.is_file():
        return
    if not marker:
        raise BadInput(f"{folder} is not empty. Choose another folder with --out.")
    if not (folder / marker).exists():
        raise BadInput(f"{folder} holds something other than {what}. Choose an empty folder.")


def json_text(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, value: object) -> None:
    write(path, json_text(value), durable=True)


def digest(*values: object) -> str:
    """A short name for JSON-like values, the same in every process."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def checksums(contents: Iterable[tuple[str, bytes]]) -> bytes:
    """A SHA256SUMS file for these names and contents, in their order."""
    lines = (f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in contents)
    return "".join(lines).encode()
