"""Runs lm-eval itself, in an environment of its own, and stores each of its cases as a record.

lm-eval keeps every answer in a cache of its own as it comes, so an interrupted task goes on.
"""

import io
import itertools
import json
import os
import re
import shlex
import subprocess
import time
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from dsv4lab import workspace
from dsv4lab.base import children, files, privacy
from dsv4lab.base.files import Json
from dsv4lab.base.progress import Progress
from dsv4lab.client import form
from dsv4lab.client.endpoint import Endpoint, is_local
from dsv4lab.client.reply import MAX_STORED_CHARS, Reply
from dsv4lab.conclusion import clip
from dsv4lab.errors import BadInput, Failed, NotJudged, suggest
from dsv4lab.experiments.accuracy.scores import PUBLISHED_SHOTS, PUBLISHED_TASK
from dsv4lab.experiments.accuracy.stage import AccuracySettings
from dsv4lab.lab import Lab
from dsv4lab.server import engines, weights

ENVIRONMENT = "lm-eval"
ON_MODELSCOPE = {"openai/gsm8k": "AI-ModelScope/gsm8k"}
LOADERS = {".parquet": "parquet", ".jsonl": "json", ".json": "json", ".csv": "csv"}
SPLITS = ("train", "validation", "dev", "test")
PROGRESS = re.compile(r"Requesting API:.*\| *(\d+)/(\d+)")
DECIMALS = re.compile(r"\.\d{1,30}\b")  # 0.33333333 is a number, and no loop
DECIDING = {"task", "source", "dataset", "fewshot", "cases", "streams", "max_tokens", "tokenizer"}


def python() -> str:
    """lm-eval's interpreter. It is installed at the first use."""
    return engines.install(engines.LOCKS / f"{ENVIRONMENT}.txt", engines.home(ENVIRONMENT))


def _read(path: Path) -> Json:
    """The settings in one of a task's files. Tags such as !function stay text."""
    try:
        own = yaml.load(files.read_text(path, 1 << 20), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not YAML: {error}") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply to be a task.") from None
    if not isinstance(own, dict):
        raise BadInput(f"{path} is not a task of lm-eval.")
    return own


def _with_includes(first: Path) -> dict[Path, Json]:
    """A task's file and all that it includes. Where two set a key, the earlier one here wins."""
    found: dict[Path, Json] = {}
    left = [first]
    while left:
        if (path := Path(os.path.realpath(left.pop()))) in found:
            raise BadInput(f"{path} is included twice, or includes itself. lm-eval refuses that.")
        found[path] = _read(path)
        names = found[path].get("include", [])
        left += [path.parent / str(n) for n in (names if isinstance(names, list) else [names])]
    return found


def task_file(name: str) -> Path | None:
    """The YAML file of a task: the user's own, or lm-eval's. None for a group or a tag."""
    if name.endswith((".yaml", ".yml")):
        return files.expand(name).absolute()
    shipped = next(Path(python()).parent.parent.glob("lib/*/site-packages/lm_eval/tasks"))
    paths, named = sorted(shipped.rglob("*.yaml")), re.escape(name)
    paths.sort(key=lambda path: path.stem != name)
    is_known = False
    for path in paths:
        text = path.read_text(errors="replace")
        if re.search(rf"""^"?task"?: *["']?{named}["']? *$""", text, re.MULTILINE):
            return path
        is_known = is_known or bool(re.search(rf"(?<![\w-]){named}(?![\w-])", text))
    if not is_known:
        raise BadInput(f"lm-eval has no task '{name}'.{suggest(name, (p.stem for p in paths))}")
    return None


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


def data_files(folder: Path, subset: str | None) -> dict[str, list[Path]]:
    """A folder's files by split, such as test.jsonl or main/test-00000-of-00001.parquet."""
    folder = next((f for f in (folder / str(subset), folder / "data") if f.is_dir()), folder)
    for suffix in LOADERS:
        found: dict[str, list[Path]] = {}
        for split, path in itertools.product(SPLITS, sorted(folder.glob(f"*{suffix}"))):
            if re.fullmatch(rf"{split}(-\d.*)?", path.stem.lower()):
                found.setdefault(split, []).append(path)
        if found:
            return found
    raise BadInput(f"{folder} holds no file such as test.jsonl or test-00000-of-00001.parquet.")


class Task:
    """A task with its data. All that can be wrong with them shows before a server is started."""

    def __init__(self, settings: AccuracySettings) -> None:
        self.name, self.file = str(settings.task), task_file(str(settings.task))
        self.sources = _with_includes(self.file) if self.file else {}
        self.config: Json = dict(ChainMap(*self.sources.values()))
        is_published = settings.fewshot is None and self.name == PUBLISHED_TASK
        self.shots = PUBLISHED_SHOTS if is_published else settings.fewshot
        self.data: dict[str, list[Path]] = {}
        if not (settings.data_dir or settings.source == "modelscope"):
            return
        if not self.file:
            raise BadInput(f"{self.name} is a group, so its data can come from Hugging Face only.")
        if "task" not in self.config:
            raise BadInput(f"{self.file} needs a name, such as `task: my_task`.")
        dataset = settings.dataset or ON_MODELSCOPE.get(self.config.get("dataset_path", ""))
        if not (settings.data_dir or dataset):
            raise BadInput(f"Name the data of {self.name} on ModelScope in accuracy.dataset.")
        folder = Path(settings.data_dir) if settings.data_dir else _from_modelscope(str(dataset))
        self.data = data_files(folder, self.config.get("dataset_name"))
        needed = [self.config.get("test_split") or self.config.get("validation_split")]
        needed += [self.config.get("fewshot_split")] if self.shots != 0 else []
        if missing := [split for split in needed if split and split not in self.data]:
            raise BadInput(f"{self.name} needs a {missing[0]} file, and {folder} has none.")

    @property
    def content(self) -> str:
        """A name that changes when the task's own files do."""
        paths = [*self.sources, *(p for paths in self.data.values() for p in paths)]
        return files.digest(files.checksums(("", path.read_bytes()) for path in paths))

    def argument(self, folder: Path) -> str:
        """What --tasks takes. With data of one's own, it is a file that includes the task's."""
        if not self.data:
            return str(self.file) if self.name.endswith((".yaml", ".yml")) else self.name
        loader = LOADERS[next(iter(self.data.values()))[0].suffix]
        listed = {split: list(map(str, paths)) for split, paths in self.data.items()}
        own: Json = {"include": str(self.file), "task": self.config["task"], "dataset_path": loader}
        own |= {"dataset_name": None, "dataset_kwargs": {"data_files": listed}}
        splits = {key: split for key, split in self.config.items() if key.endswith("_split")}
        own |= {key: None for key, split in splits.items() if split not in listed}
        files.write(path := folder / "task.yaml", yaml.safe_dump(own))
        return str(path)


def _command(lab: Lab, endpoint: Endpoint, task: Task, folder: Path) -> list[str]:
    settings = AccuracySettings.of(lab.profile)
    model: Json = {"model": endpoint.model, "base_url": f"{endpoint.url}/v1/completions"}
    model |= {"num_concurrent": settings.streams, "timeout": int(endpoint.timeout_s) or 1}
    model |= {"max_gen_toks": settings.max_tokens, "tokenized_requests": False}
    model |= {"tokenizer_backend": None}
    # Only a task that scores given text needs a tokenizer.
    if task.config.get("output_type") != "generate_until":
        served = weights.location(lab.profile.model) if lab.profile.launches else None
        if tokenizer := settings.tokenizer or served:
            model |= {"tokenizer_backend": "huggingface", "tokenizer": str(tokenizer)}
            model |= {"max_length": endpoint.max_model_len or 2048}
    words = [python(), "-m", "lm_eval", "--model", "local-completions"]
    words += ["--model_args", json.dumps(model), "--tasks", task.argument(folder)]
    words += [] if task.shots is None else ["--num_fewshot", str(task.shots)]
    return words + ([] if settings.cases is None else ["--limit", str(settings.cases)])


def _environment(url: str, offline: bool) -> dict[str, str]:
    env = {**os.environ, **workspace.NO_TELEMETRY, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    env |= {"OPENAI_API_KEY": os.environ.get("VLLM_API_KEY", "").strip() or "none"}
    env |= {"HF_DATASETS_CACHE": str(workspace.cache() / "datasets" / "prepared")}
    env |= {"HF_DATASETS_OFFLINE": "1"} if offline else {}
    if is_local(url):
        direct = env.get("no_proxy") or env.get("NO_PROXY", "")
        env["no_proxy"] = env["NO_PROXY"] = f"{direct},127.0.0.1,localhost,{urlsplit(url).hostname}"
    env.pop("PYTHONPATH", None)
    return env


def _execute(argv: list[str], env: dict[str, str], log: Path) -> str | None:
    """Run lm-eval, and print its progress. If it fails, returns its first error."""
    first_error, before, progress = "", "", ""
    with (
        files.writing(log),
        log.open("a", encoding="utf-8") as file,
        children.tied(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
        Progress("running lm-eval", note=lambda: progress),
    ):
        output = io.TextIOWrapper(process.stdout or io.BytesIO(), errors="replace")
        for line in map(privacy.redact, output):
            if counts := PROGRESS.search(line):
                progress = "{} of {} requests".format(*counts.groups())
                continue
            file.write(line)
            if before.startswith("  ") and line[:1].isalpha():  # the end of a traceback
                first_error = first_error or line.strip()
            before = line if line.strip() else before
        return clip(first_error or before.strip() or "no message", 800) if process.wait() else None


def _cases(out: Path, tasks: list[str]) -> Iterator[Json]:
    """lm-eval's samples. It writes a line for each of a case's filters, and these are joined."""
    for task in tasks:
        cases: dict[int, Json] = {}
        for path in out.rglob(f"samples_{task}_????-??-??T*.jsonl"):
            for sample in map(json.loads, path.read_bytes().splitlines()):
                said = sample["resps"][0][0]
                answer = said if isinstance(said, str) else ""  # or it scored given text
                asked = str(sample["arguments"])
                flaw = form.find(
                    DECIMALS.sub(".5", answer), asked, cut=True, model="weak", copies=True
                )
                case = {"task": task, "case": sample["doc_id"], "scores": {}}
                case |= {"prompt": files.digest(sample["prompt_hash"], sample["target_hash"])}
                case |= {"answer": answer[:MAX_STORED_CHARS], "target": sample["target"][-200:]}
                case = cases.setdefault(sample["doc_id"], case | {"flaw": flaw and flaw.kind})
                case["scores"] |= {f"{m},{sample['filter']}": sample[m] for m in sample["metrics"]}
        yield from cases.values()


def _with_outcome(case: Json) -> Json:
    """Judge a case by its first metric, or by GSM8K's lenient filter, which forgives the format."""
    scores = case["scores"]
    metric = next((name for name in scores if "flexible" in name), next(iter(scores), None))
    outcome = "done" if scores.get(metric) not in (0, 1) else "pass" if scores[metric] else "wrong"
    return case | {"metric": metric, "outcome": outcome}


def _cache_name(lab: Lab) -> str:
    """A name for lm-eval's cache, which knows nothing of the server.

    The name is stored like an answer. So a new cache starts when stored answers no longer count.
    """
    settings, records = AccuracySettings.of(lab.profile), lab.run.records
    parts = [lab.backend.identity.answers, settings.streams, settings.max_tokens]

    def begin(endpoint: Endpoint) -> Json:
        scored = [record for record in records.of("lm_eval") if record["outcome"] == "done"]
        earlier = len(scored) + len(records.of("lm_eval_cache"))
        name = files.digest(*parts, earlier) if earlier else files.digest(*parts)
        return {"outcome": "done", "cache_name": name}

    question = settings.model_dump(include={"streams", "max_tokens"})
    return str(lab.measure("lm_eval_cache", question, begin)["cache_name"])


def run(lab: Lab, task: Task) -> Any:
    """Run the task, and return its record. The cases are records with the same `batch`."""
    settings = AccuracySettings.of(lab.profile)
    question = settings.model_dump(include=DECIDING) | {"content": task.content}

    def request(endpoint: Endpoint) -> Json:
        server = _cache_name(lab)
        folder, began = lab.run.path / "lm-eval" / files.digest(server, question), time.monotonic()
        out = folder / f"out-{time.time_ns()}"
        command = _command(lab, endpoint, task, folder)
        files.write(folder / "command.txt", shlex.join(command))
        cache = folder.parent / f".{server}"  # hidden, so that no bundle takes it
        env = _environment(endpoint.url, bool(task.data))
        kept = ["--log_samples", "--output_path", str(out), "--use_cache", str(cache)]
        if problem := _execute(command + kept, env, folder / "lm-eval.log"):
            if trouble := endpoint.unhealthy(lab.profile.engine.health_timeout_s):
                if trouble.startswith("HTTP 4"):
                    raise NotJudged(f"The server refuses lm-eval's requests: {trouble}")
                return Reply(failure="error", error=trouble).record()
            raise Failed(f"lm-eval failed: {problem} Its log is {folder / 'lm-eval.log'}")
        results = files.read_json(next(out.rglob("results_*.json")))
        head = {"kind": "eval_case", "batch": out.name, "start": endpoint.start} | lab.labels
        cases = map(_with_outcome, _cases(out, list(results["configs"])))
        lab.backend.store(*(head | case for case in cases))
        found = {"batch": out.name, "results": results["results"], "shots": results["n-shot"]}
        found |= {"command": shlex.join(command), "seconds": round(time.monotonic() - began, 1)}
        return found | {"outcome": "done", "error": None}

    record = lab.measure("lm_eval", question, request)
    if record["error"]:
        raise Failed(f"The server stopped answering lm-eval: {record['error']}")
    return record
