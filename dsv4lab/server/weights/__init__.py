"""A model's weights: their download, and the runtime tree that the engine loads.

A download never writes over another model. The tree has links to the weights and its own config.
"""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from dsv4lab import workspace
from dsv4lab.base import files, overlay, privacy
from dsv4lab.base.files import Json
from dsv4lab.base.progress import Progress
from dsv4lab.conclusion import Conclusion, bytes_label, say
from dsv4lab.errors import BadInput, Failed, LabError, suggest
from dsv4lab.profile.schema import Model
from dsv4lab.server import environment
from dsv4lab.server.weights import canary, hubs, shards

RECEIPT = ".dsv4lab-download.json"
SHAPE_KEYS = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size", "dspark_block_size")
SPARE_BYTES = 100 << 20
HASHING_THREADS = 8
NO_INDEXER = "{model} has no indexer, so index_topk would be accepted and change nothing."
OUT_OF_REACH = (
    " Where Hugging Face is out of reach, pass --set model.source=modelscope, "
    "or name a mirror in HF_ENDPOINT."
)


def title(model: Model) -> str:
    return model.id or (Path(model.dir).name if model.dir else model.served_name) or "the model"


def location(model: Model) -> Path:
    if model.dir:
        return Path(model.dir)
    revision = hubs.made_revision(model) if model.is_ours else model.revision
    name = f"{model.id}@{revision}" if revision else str(model.id)
    return workspace.cache() / "models" / model.source / name.replace("/", "--")


def require(model: Model) -> Path:
    """The weights' folder, or an error that says how to get it."""
    if model.is_ours:
        fetch(model)
    folder = location(model)
    if not (folder / "config.json").is_file():
        cure = "Run notebooks/02_download.ipynb first, with the same profile."
        if model.source == "local":
            cure = "Point MODEL_DIR (model.dir) at the folder that holds config.json."
        raise Failed(f"There is no model in {folder}. {cure}")
    refuse_another_model(model, folder)
    return folder


def config(model: Model) -> Json:
    """config.json as the model ships it."""
    return files.read_json(require(model) / "config.json")


def known_config(model: Model) -> Json | None:
    """config.json, or None if it would have to be downloaded."""
    if model.source == "miniature":
        return files.read_json(hubs.miniature_files(model)["config.json"])
    if model.source == "canary":
        return canary.config(str(model.id))
    path = location(model) / "config.json"
    return files.read_json(path) if path.is_file() else None


def names(model: Model) -> list[str | None]:
    """The names that the downloaded revision goes by. The first changes least often."""
    path = require(model) / RECEIPT
    receipt: Json = files.read_json(path) if path.exists() else {"revision": None}
    known = [receipt["revision"], *receipt.get("aliases", ())]
    return known[::-1] if model.source == "huggingface" and not model.revision else known


def weight_bytes(model: Model) -> int:
    """The size of the shards that are on disk."""
    return _size_on_disk(location(model), "*.safetensors")


def fetch(model: Model) -> Json:
    """Download what is missing or damaged, verify the whole, and return the receipt."""
    folder = location(model)
    if model.source == "local":
        receipt: Json = {"source": "local", "id": title(model), "revision": None}
        _require_whole(require(model))
    else:
        with FileLock(workspace.cache() / "locks" / files.digest(folder.resolve())):
            receipt = refuse_another_model(model, folder)
            present = all((folder / name).exists() for name in receipt.get("files", ()))
            if not (receipt.get("complete") and present) or shards.verify(folder):
                receipt = _download(model, folder, receipt)
    expected = shards.expected_shards(folder)
    described = {key: receipt.get(key) for key in ("source", "id", "revision", "adopted")}
    described |= {"hashed": True} if receipt.get("hashed") else {}
    return described | {
        "folder": str(folder),
        "shards": len(expected),
        "bytes": weight_bytes(model),
    }


def refuse_another_model(model: Model, folder: Path) -> Json:
    """Raise if the folder's receipt names another model. Returns the receipt, if any."""
    if model.source == "local" or not (folder / RECEIPT).exists():
        return {}
    receipt = files.read_json(folder / RECEIPT)
    revisions = (None, receipt.get("asked_revision"), receipt.get("revision"))
    if receipt.get("id") != model.id or model.revision not in revisions:
        raise _another_model(model, folder, f"{receipt.get('id')} at {receipt.get('revision')}")
    return receipt


def _another_model(model: Model, folder: Path, evidence: str) -> BadInput:
    return BadInput(
        f"{folder} holds another model than {model.id} ({evidence}), and was left as it is. "
        "Point MODEL_DIR (model.dir) at another folder."
    )


def _download(model: Model, folder: Path, earlier: Json) -> Json:
    pinned = model.source == "huggingface" and earlier.get("revision")
    damaged = {problem.file for problem in shards.verify(folder)} if folder.is_dir() else set()
    with _hub_errors(model):
        remote = hubs.connect(model.model_copy(update={"revision": pinned}) if pinned else model)
        hashed = earlier.get("hashed", False)
        if not earlier and folder.is_dir():
            _refuse_by_content(model, folder, remote, damaged)
            hashed = _refuse_by_hash(model, folder, remote, damaged)
    known = (remote.revision, *remote.aliases)
    if earlier.get("source") == model.source and earlier["revision"] not in known:
        moved = f"revision {earlier['revision']}, where the hub now has {remote.revision}"
        raise _another_model(model, folder, moved)
    # A file that is there and sound is never fetched again, so an edited config.json stays.
    needed = [name for name in remote.sizes if name in damaged or not (folder / name).exists()]
    held_bytes, partial_bytes = _size_on_disk(folder), _size_on_disk(folder, "*.incomplete*")
    kept_bytes = sum((folder / n).stat().st_size for n in remote.sizes.keys() - set(needed))
    total_bytes = sum(remote.sizes.values())
    missing_bytes = sum(remote.sizes[name] for name in needed) - partial_bytes
    free_bytes = environment.free_bytes(folder)
    if needed and missing_bytes + SPARE_BYTES > free_bytes:
        cure = "set DSV4LAB_CACHE or canary.size=small" if model.is_ours else "set MODEL_DIR"
        raise Failed(
            f"{model.id} needs {bytes_label(missing_bytes)} more in {folder}, and only "
            f"{bytes_label(free_bytes)} is free. Free some space, or {cure}."
        )
    if needed and (warning := environment.network_volume(folder, total_bytes)):
        print(f"Warning: {warning}")
    receipt = {
        "source": model.source,
        "id": model.id,
        "asked_revision": model.revision,
        "revision": remote.revision,
        "aliases": list(remote.aliases),
        "adopted": earlier.get("adopted", kept_bytes > 0),
        "hashed": hashed,
        "files": sorted(remote.sizes),
    }
    files.write_json(folder / RECEIPT, receipt | {"complete": False})
    others_bytes = held_bytes - kept_bytes - partial_bytes

    def progress() -> str:
        here = min(max(_size_on_disk(folder) - others_bytes, 0), total_bytes)
        return f"{bytes_label(here)} of {bytes_label(total_bytes)} ({here / total_bytes:.0%})"

    for name in needed:
        (folder / name).unlink(missing_ok=True)
    if needed:
        with _hub_errors(model), Progress(f"fetching {model.id}", note=progress):
            remote.fetch(needed, folder)
        print(progress())
    if absent := [name for name in needed if not (folder / name).exists()]:
        raise Failed(f"{absent[0]} did not arrive from {model.source}. Run this again to resume.")
    _require_whole(folder)
    files.write_json(folder / RECEIPT, receipt | {"complete": True})
    return receipt


def _refuse_by_content(model: Model, folder: Path, remote: hubs.Remote, damaged: set[str]) -> None:
    """Raise unless a folder that has no receipt holds this same model."""
    for path in folder.iterdir():
        if path.suffix in (".safetensors", ".gguf") and path.exists():
            size, listed = path.stat().st_size, remote.sizes.get(path.name, -1)
            if size > listed or (size < listed and path.name not in damaged):
                raise _another_model(model, folder, f"its {path.name} is not that model's")
    if (folder / "config.json").exists() and "config.json" not in damaged:
        with tempfile.TemporaryDirectory() as scratch:
            remote.fetch(["config.json"], Path(scratch))
            theirs = files.read_json(Path(scratch, "config.json"))
        ours = files.read_json(folder / "config.json")
        for key in SHAPE_KEYS:
            if ours.get(key) != theirs.get(key):
                raise _another_model(model, folder, f"its {key} is {ours.get(key)}")


def _refuse_by_hash(model: Model, folder: Path, remote: hubs.Remote, damaged: set[str]) -> bool:
    """Raise unless the shards that are there are the hub's. True if each could be compared.

    Another revision has shards of the same sizes, and so has a transfer that left holes in them.
    """

    def sha256(name: str) -> str:
        with (folder / name).open("rb") as shard:
            return hashlib.file_digest(shard, "sha256").hexdigest()

    listed = [name for name in remote.sizes if name.endswith(".safetensors")]
    kept = [name for name in listed if name not in damaged and (folder / name).exists()]
    known = [name for name in kept if name in remote.sha256]
    pool = ThreadPoolExecutor(HASHING_THREADS)
    try:
        with Progress("hashing the shards that are already there"):
            for name, found in zip(known, pool.map(sha256, known), strict=True):
                if found != remote.sha256[name]:
                    raise _another_model(model, folder, f"its {name} has another SHA-256")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return bool(kept) and known == kept


def _require_whole(folder: Path, cure: str = "") -> None:
    if problems := shards.verify(folder):
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        listed = "; ".join(map(str, problems[:5])) + more
        raise Failed(f"The weights in {folder} are not whole: {listed}.{cure}")


def _size_on_disk(folder: Path, pattern: str = "*") -> int:
    total = 0
    for path in folder.rglob(pattern):
        with contextlib.suppress(OSError):  # the client renames files while we count
            total += path.stat().st_size if path.is_file() else 0
    return total


@contextlib.contextmanager
def _hub_errors(model: Model) -> Iterator[None]:
    try:
        yield
    except LabError:
        raise
    except Exception as error:  # each client has a family of errors of its own
        cause = privacy.redact(" ".join(str(error).split())[:400]) or type(error).__name__
        if model.is_ours:
            raise Failed(f"Could not write {model.id}: {cause}.") from None
        elsewhere = OUT_OF_REACH if model.source == "huggingface" else ""
        raise Failed(
            f"Could not get {model.id} from {model.source}: {cause}. Run this again to resume, "
            f"or set model.source=local if the weights are already here.{elsewhere}"
        ) from None


def conclude_download(receipt: Json) -> Conclusion:
    """Check the folder as it is now, which may not be as it was when `fetch` returned."""
    if problems := shards.verify(Path(receipt["folder"])):
        return _not_whole(problems)
    size = bytes_label(receipt["bytes"])
    lines = [
        say(
            "{id} is in place: {size}, and every shard ({shards}) agrees with its header and "
            "the index.",
            id=receipt["id"],
            size=size,
            shards=receipt["shards"],
        )
    ]
    if receipt["revision"]:
        lines.append(say("Revision: {revision}.", revision=receipt["revision"]))
    adopted = say("Some files were there already. They fit this revision, but were not hashed.")
    warnings = [adopted] if receipt["adopted"] else []
    if receipt.get("hashed"):
        lines.append(
            say("Some files were there already. The shards among them have the hub's SHA-256.")
        )
        warnings = []
    facts = {"revision": receipt["revision"]}
    return Conclusion(lines, warnings, checks=[shards.as_check([])], facts=facts)


def tree_location(model: Model) -> Path:
    """The runtime tree's folder. It is `run_dir`, unless that lies among the weights."""
    weights = location(model)
    if model.run_dir and not overlay.overlaps(Path(model.run_dir), weights):
        return Path(model.run_dir)
    name = f"{weights.name}-{files.digest(weights, model.overrides)[:8]}"
    return workspace.cache() / "trees" / name


def overridden(model: Model, config: Json) -> Json:
    """`config` with the model's overrides, refusing those that would silently do nothing."""
    for key in model.overrides.keys() - config.keys():
        if key == "index_topk":
            raise BadInput(NO_INDEXER.format(model=title(model)))
        if hint := suggest(key, config, cutoff=0.85):
            raise BadInput(f"config.json has no key '{key}'.{hint}")
    return config | model.overrides


def runtime_config(model: Model) -> bytes:
    """The config.json that the engine reads."""
    return files.json_text(overridden(model, config(model))).encode()


def build_tree(model: Model) -> overlay.Built:
    """Link the weights into the runtime tree, and write its config.json with the overrides."""
    weights, tree = require(model), tree_location(model)
    cure = " Run notebooks/02_download.ipynb, which fetches what is missing or damaged."
    _require_whole(weights, cure)
    if any(not path.is_symlink() for path in tree.glob("*.safetensors")):
        raise BadInput(
            f"{tree} holds weights of its own, so it cannot be the runtime tree of {weights}. "
            "Point RUN_MODEL_DIR (model.run_dir) at another folder."
        )
    return overlay.build(tree, overlay.listing(weights), {"config.json": runtime_config(model)})


def tree_changes(model: Model) -> list[Json]:
    """One row for each override, beside the value that the model ships."""
    shipped = config(model)
    return [
        {"key": key, "shipped": json.dumps(shipped.get(key)), "runtime": json.dumps(value)}
        for key, value in model.overrides.items()
    ]


def conclude_tree(model: Model, built: overlay.Built) -> Conclusion:
    """Check the tree as the engine will read it: through its links, and with its own config."""
    problems = shards.verify(built.path)
    if not problems and (built.path / "config.json").read_bytes() != runtime_config(model):
        problems.append(shards.Problem("config.json", "lacks the profile's overrides"))
    if problems:
        return _not_whole(problems)
    changed = ", ".join(f"{key} = {value}" for key, value in model.overrides.items())
    lines = [
        say(
            "The runtime tree links {count} files and has its own config.json.",
            count=len(built.linked),
        )
    ]
    lines.append(
        say("Overridden: {changed}.", changed=changed) if changed else say("Nothing is overridden.")
    )
    text = "A file that was already in the tree is kept as {name}."
    warnings = [say(text, name=name) for name in built.set_aside]
    if model.run_dir and built.path != Path(model.run_dir):
        warnings.append(
            say(
                "RUN_MODEL_DIR overlaps the weights, so the tree is in {path}.",
                path=str(built.path),
            )
        )
    return Conclusion(lines, warnings, checks=[shards.as_check([])])


def _not_whole(problems: list[shards.Problem]) -> Conclusion:
    line = say("The model's files are not whole: {what}.", what="; ".join(map(str, problems[:5])))
    return Conclusion([line], checks=[shards.as_check(problems)])
