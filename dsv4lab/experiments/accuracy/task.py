"""A task of lm-eval: its YAML files, and its data from a folder or from ModelScope."""

import os
import re
from collections import ChainMap
from pathlib import Path

import yaml

from dsv4lab import workspace
from dsv4lab.base import files, folders
from dsv4lab.base.files import Json
from dsv4lab.conclusion import clip
from dsv4lab.errors import BadInput, Failed, suggest
from dsv4lab.experiments.accuracy.scores import PUBLISHED_SHOTS, PUBLISHED_TASK
from dsv4lab.experiments.accuracy.stage import AccuracySettings
from dsv4lab.server import installing

ENVIRONMENT = "lm-eval"
ON_MODELSCOPE = {"openai/gsm8k": "AI-ModelScope/gsm8k"}
LOADERS = {".parquet": "parquet", ".jsonl": "json", ".json": "json", ".csv": "csv"}
SPLITS = ("train", "validation", "dev", "test")
SPLIT_KEYS = ("training_split", "validation_split", "test_split", "fewshot_split")  # of a task
YAML_SUFFIXES = (".yaml", ".yml")


def python() -> str:
    """lm-eval's interpreter. It is installed at the first use."""
    return installing.install(installing.LOCKS / f"{ENVIRONMENT}.txt", installing.home(ENVIRONMENT))


class Task:
    """A task with its data. All that can be wrong with them shows before a server is started."""

    def __init__(self, settings: AccuracySettings) -> None:
        self.name = str(settings.task)
        self.is_users_file = self.name.endswith(YAML_SUFFIXES)
        self.file: Path | None  # None for a group or a tag
        if self.is_users_file:
            self.file = files.expand(self.name).absolute()
        else:
            self.file = _shipped_file(self.name)
        self.sources = _with_includes(self.file) if self.file else {}
        self.config: Json = dict(ChainMap(*self.sources.values()))
        self.shots = settings.fewshot
        if self.shots is None and self.name == PUBLISHED_TASK:
            self.shots = PUBLISHED_SHOTS
        self.data: dict[str, list[Path]] = {}  # by split. Empty if lm-eval fetches its own
        if settings.data_dir or settings.source == "modelscope":
            self.data = self._find_data(settings)

    @property
    def content(self) -> str:
        """A name that changes when the task's own files do."""
        paths = [*self.sources, *(path for paths in self.data.values() for path in paths)]
        return files.digest(folders.checksums(("", path.read_bytes()) for path in paths))

    def argument(self, folder: Path) -> str:
        """What --tasks takes. With data of one's own, it is a file that includes the task's."""
        if not self.data:
            return str(self.file) if self.is_users_file else self.name
        first_file = next(iter(self.data.values()))[0]
        data_files = {split: list(map(str, paths)) for split, paths in self.data.items()}
        config: Json = {
            "include": str(self.file),
            "task": self.config["task"],
            "dataset_path": LOADERS[first_file.suffix],
            "dataset_name": None,
            "dataset_kwargs": {"data_files": data_files},
        }
        for key in SPLIT_KEYS:
            if key in self.config and self.config[key] not in data_files:
                config[key] = None
        path = folder / "task.yaml"
        files.write(path, yaml.safe_dump(config))
        return str(path)

    def _find_data(self, settings: AccuracySettings) -> dict[str, list[Path]]:
        if not self.file:
            raise BadInput(f"{self.name} is a group, so its data can come from Hugging Face only.")
        if "task" not in self.config:
            raise BadInput(f"{self.file} needs a name, such as `task: my_task`.")
        dataset = settings.dataset or ON_MODELSCOPE.get(self.config.get("dataset_path", ""))
        if settings.data_dir:
            folder = Path(settings.data_dir)
        elif dataset:
            folder = _from_modelscope(dataset)
        else:
            raise BadInput(f"Name the data of {self.name} on ModelScope in accuracy.dataset.")
        data = _files_by_split(folder, self.config.get("dataset_name"))
        needed = [self.config.get("test_split") or self.config.get("validation_split")]
        if self.shots != 0:
            needed.append(self.config.get("fewshot_split"))
        for split in needed:
            if split and split not in data:
                raise BadInput(f"{self.name} needs a {split} file, and {folder} has none.")
        return data


def _shipped_file(name: str) -> Path | None:
    """The YAML file of one of lm-eval's own tasks. None for a group or a tag."""
    shipped = next(Path(python()).parent.parent.glob("lib/*/site-packages/lm_eval/tasks"))
    paths = sorted(shipped.rglob("*.yaml"))
    paths.sort(key=lambda path: path.stem != name)  # the likeliest file is read first
    # There are thousands of files, so they are searched and not parsed.
    defines = re.compile(rf"""^"?task"?: *["']?{re.escape(name)}["']? *$""", re.MULTILINE)
    mentions = re.compile(rf"(?<![\w-]){re.escape(name)}(?![\w-])")
    is_mentioned = False
    for path in paths:
        text = files.as_text(path.read_bytes())
        if defines.search(text):
            return path
        is_mentioned = is_mentioned or bool(mentions.search(text))
    if not is_mentioned:
        raise BadInput(f"lm-eval has no task '{name}'.{suggest(name, (p.stem for p in paths))}")
    return None


def _with_includes(first: Path) -> dict[Path, Json]:
    """A task's file and all that it includes. Where two set a key, the earlier one here wins."""
    configs: dict[Path, Json] = {}
    unread = [first]
    while unread:
        path = Path(os.path.realpath(unread.pop()))
        if path in configs:
            raise BadInput(f"{path} is included twice, or includes itself. lm-eval refuses that.")
        configs[path] = _read(path)
        included = configs[path].get("include", [])
        if not isinstance(included, list):
            included = [included]
        unread += [path.parent / str(name) for name in included]
    return configs


def _read(path: Path) -> Json:
    """The settings in one of a task's files. Tags such as !function stay text."""
    try:
        config = yaml.load(files.read_text(path, 1 << 20), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not YAML: {error}") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply to be a task.") from None
    if not isinstance(config, dict):
        raise BadInput(f"{path} is not a task of lm-eval.")
    return config


def _from_modelscope(dataset: str) -> Path:
    from modelscope import snapshot_download

    folder = workspace.cache() / "datasets" / files.digest(dataset)
    if not (folder / ".ready").exists():
        os.environ.update(workspace.NO_TELEMETRY)
        try:
            snapshot_download(dataset, repo_type="dataset", local_dir=str(folder))
        except Exception as error:
            cause = clip(str(error), 500)
            raise Failed(f"Cannot fetch {dataset} from ModelScope: {cause}") from None
        files.write(folder / ".ready", "")
    return folder


def _files_by_split(folder: Path, subset: str | None) -> dict[str, list[Path]]:
    """A folder's files by split, such as test.jsonl or main/test-00000-of-00001.parquet."""
    for inner in (folder / str(subset), folder / "data"):
        if inner.is_dir():
            folder = inner
            break
    for suffix in LOADERS:
        paths = sorted(folder.glob(f"*{suffix}"))
        by_split = {}
        for split in SPLITS:
            if matching := [p for p in paths if re.fullmatch(rf"{split}(-\d.*)?", p.stem.lower())]:
                by_split[split] = matching
        if by_split:
            return by_split
    raise BadInput(f"{folder} holds no file such as test.jsonl or test-00000-of-00001.parquet.")
