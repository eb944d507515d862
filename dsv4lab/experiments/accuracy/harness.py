"""Runs lm-eval itself, in an environment of its own, and stores each of its cases as a record.

lm-eval keeps every answer in a cache of its own as it comes, so an interrupted task goes on.
"""

import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast
from urllib.parse import urlsplit

from dsv4lab import workspace
from dsv4lab.base import children, files, privacy
from dsv4lab.base.files import Json
from dsv4lab.base.progress import QUIET_S, Progress
from dsv4lab.client import form
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import MAX_STORED_CHARS, Reply
from dsv4lab.client.transport import is_local
from dsv4lab.conclusion import clip
from dsv4lab.errors import Failed, NotJudged
from dsv4lab.experiments.accuracy.records import EvalCase, Evaluation
from dsv4lab.experiments.accuracy.stage import AccuracySettings
from dsv4lab.experiments.accuracy.task import Task, python
from dsv4lab.lab import Lab
from dsv4lab.server import launcher, weights

PROGRESS = re.compile(r"Requesting API:.*\| *(?P<done>\d+)/(?P<total>\d+)")
DECIMALS = re.compile(r"\.\d{1,30}\b")  # 0.33333333 is a number, and no loop
# lm-eval's filters that forgive an answer's format, such as GSM8K's
LENIENT_FILTERS = ("flexible-extract", "flexible_extract")
SETTINGS_IN_THE_ID = {
    *("task", "source", "dataset", "fewshot", "cases"),
    *("streams", "max_tokens", "tokenizer"),
}


def run(lab: Lab, task: Task) -> Evaluation:
    """Run the task, and return its record. The cases are records with the same `batch`."""
    settings = AccuracySettings.of(lab.profile)
    question = settings.model_dump(include=SETTINGS_IN_THE_ID) | {"content": task.content}

    def request(endpoint: Endpoint) -> Json:
        return _evaluate(lab, endpoint, task, question)

    record = cast(Evaluation, lab.measure("lm_eval", question, request))
    if record["error"]:
        raise Failed(f"The server stopped answering lm-eval: {record['error']}")
    return record


def _evaluate(lab: Lab, endpoint: Endpoint, task: Task, question: Json) -> Json:
    """Run lm-eval once, store its cases, and return the keys of its own record."""
    cache_name = _cache_name(lab)
    began = time.monotonic()
    folder = lab.run.path / "lm-eval" / files.digest(cache_name, question)
    cache = folder.parent / f".{cache_name}"  # hidden, so that no bundle takes it
    out = folder / f"out-{time.time_ns()}"
    log = folder / "lm-eval.log"
    command = _command(lab, endpoint, task, folder)
    files.write(folder / "command.txt", shlex.join(command))
    argv = [*command, "--log_samples", "--output_path", str(out), "--use_cache", str(cache)]
    problem = _execute(argv, _environment(endpoint.url, offline=bool(task.data)), log)
    if problem:
        trouble = endpoint.unhealthy(lab.profile.engine.health_timeout_s)
        if not trouble:
            raise Failed(f"lm-eval failed: {problem} Its log is {log}")
        if trouble.startswith("HTTP 4"):
            raise NotJudged(f"The server refuses lm-eval's requests: {trouble}")
        return Reply(failure="error", error=trouble).record()

    results = files.read_json(next(out.rglob("results_*.json")))
    head = {"kind": "eval_case", "batch": out.name, "start": endpoint.start} | lab.labels
    cases = [case for name in results["configs"] for case in _cases(out, name)]
    lab.backend.store(*({**head, **case} for case in cases))
    return {
        "batch": out.name,
        "results": results["results"],
        "shots": results["n-shot"],
        "command": shlex.join(command),
        "seconds": round(time.monotonic() - began, 1),
        "outcome": "done",
        "error": None,
    }


def _cache_name(lab: Lab) -> str:
    """A name for lm-eval's cache, which knows nothing of the server.

    The name is stored like an answer. So a new cache starts when stored answers no longer count.
    """
    settings = AccuracySettings.of(lab.profile)
    records = lab.run.records
    parts = [lab.backend.identity.answers, settings.streams, settings.max_tokens]

    def begin(endpoint: Endpoint) -> Json:
        scored = [record for record in records.of("lm_eval") if record["outcome"] == "done"]
        earlier = len(scored) + len(records.of("lm_eval_cache"))
        name = files.digest(*parts, earlier) if earlier else files.digest(*parts)
        return {"outcome": "done", "cache_name": name}

    question = settings.model_dump(include={"streams", "max_tokens"})
    return str(lab.measure("lm_eval_cache", question, begin)["cache_name"])


def _command(lab: Lab, endpoint: Endpoint, task: Task, folder: Path) -> list[str]:
    settings = AccuracySettings.of(lab.profile)
    model: Json = {
        "model": endpoint.model,
        "base_url": f"{endpoint.url}/v1/completions",
        "num_concurrent": settings.streams,
        "timeout": int(endpoint.timeout_s) or 1,
        "max_gen_toks": settings.max_tokens,
        "tokenized_requests": False,
        "tokenizer_backend": None,
    }
    # Only a task that scores given text needs a tokenizer.
    if task.config.get("output_type") != "generate_until":
        is_ours = launcher.of(lab.profile).starts_server
        served = weights.location(lab.profile.model) if is_ours else None
        if tokenizer := settings.tokenizer or served:
            model["tokenizer_backend"] = "huggingface"
            model["tokenizer"] = str(tokenizer)
            model["max_length"] = endpoint.max_model_len or 2048
    words = [python(), "-m", "lm_eval", "--model", "local-completions"]
    words += ["--model_args", json.dumps(model), "--tasks", task.argument(folder)]
    if task.shots is not None:
        words += ["--num_fewshot", str(task.shots)]
    if settings.cases is not None:
        words += ["--limit", str(settings.cases)]
    return words


def _environment(url: str, offline: bool) -> dict[str, str]:
    env = {
        **os.environ,
        **workspace.NO_TELEMETRY,
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_DATASETS_CACHE": str(workspace.cache() / "datasets" / "prepared"),
        "OPENAI_API_KEY": os.environ.get("VLLM_API_KEY", "").strip() or "none",
        "TQDM_MININTERVAL": str(QUIET_S / 3),  # or its progress bars would fill the log
    }
    env.pop("PYTHONPATH", None)
    if offline:
        env["HF_DATASETS_OFFLINE"] = "1"
    if is_local(url):
        direct = env.get("no_proxy") or env.get("NO_PROXY", "")
        env["no_proxy"] = env["NO_PROXY"] = f"{direct},127.0.0.1,localhost,{urlsplit(url).hostname}"
    return env


class _Output:
    """Follows lm-eval's output, for its progress and its first error."""

    def __init__(self) -> None:
        self.progress = ""
        self._first_error = ""
        self._last_line = ""

    def read(self, line: str) -> None:
        if counts := PROGRESS.search(line):
            self.progress = f"{counts['done']} of {counts['total']} requests"
            return
        ends_a_traceback = self._last_line.startswith("  ") and line[:1].isalpha()
        if ends_a_traceback and not self._first_error:
            self._first_error = line
        if line.strip():
            self._last_line = line

    @property
    def error(self) -> str:
        line = (self._first_error or self._last_line).strip()
        return clip(privacy.redact(line) or "no message", 800)


def _execute(argv: list[str], env: dict[str, str], log: Path) -> str | None:
    """Run lm-eval, and print its progress. If it fails, returns its first error."""
    output = _Output()
    with Progress("running lm-eval", note=lambda: output.progress):
        status = children.run_logged(argv, log, env=env, on_line=output.read)
    return None if status == 0 else output.error


def _cases(out: Path, task: str) -> Iterator[EvalCase]:
    """A task's cases. lm-eval writes a sample for each of a case's filters, which are joined."""
    cases: dict[int, EvalCase] = {}
    for path in out.rglob(f"samples_{task}_????-??-??T*.jsonl"):
        for sample in map(json.loads, path.read_bytes().splitlines()):
            if sample["doc_id"] not in cases:
                cases[sample["doc_id"]] = _case(task, sample)
            scores = cases[sample["doc_id"]]["scores"]
            for metric in sample["metrics"]:
                scores[f"{metric},{sample['filter']}"] = sample[metric]
    return map(_with_outcome, cases.values())


def _case(task: str, sample: Json) -> EvalCase:
    response = sample["resps"][0][0]
    answer = response if isinstance(response, str) else ""  # or else it scored given text
    prompt = str(sample["arguments"])
    flaw = form.find(DECIMALS.sub(".5", answer), prompt, cut=True, model="weak", copies=True)
    return EvalCase(
        task=task,
        case=sample["doc_id"],
        scores={},
        prompt=files.digest(sample["prompt_hash"], sample["target_hash"]),
        answer=answer[:MAX_STORED_CHARS],
        target=sample["target"][-200:],
        flaw=flaw.kind if flaw else None,
    )


def _with_outcome(case: EvalCase) -> EvalCase:
    """Judge a case by its score under a lenient filter. With none, its first score decides."""
    scores = case["scores"]
    lenient = [name for name in scores if name.partition(",")[2] in LENIENT_FILTERS]
    metric = next(iter(lenient or scores), None)
    if metric is None or scores[metric] not in (0, 1):
        return case | EvalCase(metric=metric, outcome="done")
    return case | EvalCase(metric=metric, outcome="pass" if scores[metric] else "wrong")
