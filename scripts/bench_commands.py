"""The CPU time and memory of each command and each main call of the API, on small and large input.

    .venv/bin/python scripts/bench_commands.py [--against CHECKOUT] [--only WORD] [--repeats 3]

With --against, another checkout runs each case too, turn by turn. Requests go to the tests' fake
server, whose own time is not counted. `setup`, `canary` and `fast-kernels` are left out, since a
download or a GPU decides their time.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import secrets
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests" / "fakes"), str(ROOT / "tests")]

import fake_trace  # noqa: E402
import wheels  # noqa: E402
from fake_model import FakeModel  # noqa: E402

STORED = ROOT / "tests" / "stored"
MANY_RECORDS = 17_000
MANY_RUNS = 200
LOG_LINE = "(APIServer pid=1) INFO 01-02 03:04:05 [logger.py:1] Received request {}\n"
LAST_LINE = "RuntimeError: No HIP GPUs are available\n"
LAUNCH = "vllm serve /models/DeepSeek-V4-Flash --max-model-len 32768 --tensor-parallel-size 2\n"
# A child's peak memory starts at its parent's, so each case is started by this small program.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""
OPEN = "import dsv4lab\nlab = dsv4lab.open('endpoint', settings='engine.url={url}', stage='mine')\n"
ASK = OPEN + "for n in range(%d): lab.ask('What is 17 x 23?', max_tokens=8, repeat=n)\n"
SHOW = (
    "import seaborn\ndf = lab.frame()\nlab.table('t', 'T', df)\n"
    "lab.figure('f', 'F', seaborn.histplot(df, x='seconds'))\nlab.conclude('It answers.')\n"
)


class Case(NamedTuple):
    name: str
    command: str = ""  # the words after `dsv4lab`
    code: str = ""  # or a program
    outputs: str = "none"  # the stored runs that it starts with


CASES = [
    Case("`--help`", "--help"),
    Case("`check cpu`", "check cpu"),
    Case("`check dsw` on vLLM 0.20.1", "check dsw --set patches.vllm_dir={vllm} --set {gfx942}"),
    Case("`env`", "env"),
    Case("`verify`", "verify {root}/dsv4lab/miniature/sound"),
    Case("`plan cpu`", "plan cpu"),
    Case("`patch status` on 0.20.1", "patch status --vllm {vllm} --gpu gfx942"),
    Case("`diagnose`, one line", "diagnose {inputs}/small.log"),
    Case("`diagnose`, 200 MB", "diagnose {inputs}/large.log"),
    Case("`import`, one line", "import {inputs}/small.sh --out mine.yaml"),
    Case("`import`, 1,000 lines", "import {inputs}/large.sh --out mine.yaml"),
    Case("`trace`, one step", "trace {inputs}/small.json"),
    Case("`trace`, 20,000 steps", "trace {inputs}/large.json"),
    Case("`stack`", "stack mi300x --out made --domain llm.test --allow 10.0.0.0/8 --force"),
    Case("`init`", "init made"),
    Case("`use`", "use mini"),
    Case("`server status`", "server status"),
    Case("`needle`, one", "needle --url {url} --lengths 1K --depths 0"),
    Case("`needle`, 300", "needle --url {url} --lengths 1K,4K --repeats 50"),
    Case("`bench`, 8 streams", "bench --url {url} --output-tokens 32"),
    Case("`bench`, 128 streams", "bench --url {url} --streams 128 --output-tokens 128"),
    Case("`audit`", "audit --url {url} --lengths 2K --streams 8 --samples 32 --output-tokens 900"),
    Case("`run`, one stage", "run --url {url} --only needle --set needle.lengths=1K"),
    Case("`compare`, small runs", "compare run-0 run-1", outputs="small"),
    Case("`compare`, 17,000 records", "compare run-0 run-1", outputs="large"),
    Case("`report`, small runs", "report", outputs="small"),
    Case("`report`, 17,000 records", "report run-0", outputs="large"),
    Case("`bundle`", "bundle run-0", outputs="small"),
    Case("`draft`", "draft run-0", outputs="small"),
    Case("`names`", "names run-0", outputs="small"),
    Case("`article`", "article {inputs}/article.md", outputs="small"),
    Case("`dsv4lab.open`", code="import dsv4lab; dsv4lab.open('mini')"),
    Case("`dsv4lab.open`, 200 runs", code="import dsv4lab; dsv4lab.open('mini')", outputs="many"),
    Case("`lab.ask`, once", code=ASK % 1),
    Case("`lab.ask`, 1,000 times", code=ASK % 1000),
    Case("a table, a figure and a conclusion", code=ASK % 4 + SHOW),
    Case("`dsv4lab.frame`, small runs", code="import dsv4lab; dsv4lab.frame()", outputs="small"),
    Case(
        "`dsv4lab.frame`, 17,000 records",
        code="import dsv4lab; dsv4lab.frame('run-0')",
        outputs="large",
    ),
]


def write_inputs(folder: Path) -> None:
    (folder / "small.log").write_text(LAST_LINE)
    with (folder / "large.log").open("w") as file:
        while file.tell() < 200_000_000:
            file.writelines(LOG_LINE.format(secrets.token_hex(16)) for _ in range(1000))
        file.write(LAST_LINE)
    (folder / "small.sh").write_text(LAUNCH)
    assignments = [f'PART_{n}="${{HOME}}/part-{n}"\n' for n in range(1000)]
    (folder / "large.sh").write_text("".join(assignments) + LAUNCH)
    fake_trace.write(folder / "small.json", fake_trace.a_step())
    fake_trace.write(folder / "large.json", [e for n in range(20_000) for e in shifted_step(n)])
    (folder / "article.md").write_text("---\nruns: {a: run-0}\n---\n# A title\n\n{{ a.needle }}\n")


def shifted_step(number: int) -> list[dict]:
    events = fake_trace.a_step()
    for event in events:
        event["ts"] += 20_000 * number
        if "correlation" in event.get("args", ()):
            event["args"]["correlation"] += 1000 * number
    return events


def write_runs(folder: Path) -> None:
    """The sets of stored runs that a case can start with."""
    (folder / "none").mkdir()
    for name, count in (("small", 2), ("large", 2), ("many", MANY_RUNS)):
        for number in range(count):
            run = shutil.copytree(STORED / "format-1", folder / name / "runs" / f"run-{number}")
            if name == "large":
                add_needles(run / "records.jsonl")


def add_needles(path: Path) -> None:
    records = map(json.loads, path.read_text().splitlines())
    needle = next(each for each in records if each["kind"] == each.get("stage") == "needle")
    with path.open("a") as file:
        for repeat in range(MANY_RECORDS):
            print(json.dumps(needle | {"id": secrets.token_hex(8), "repeat": repeat}), file=file)


def measure(case: Case, checkout: Path, inputs: Path, names: dict) -> tuple[float, float]:
    """The CPU seconds and peak MiB of one case, in a new workspace."""
    words = ["-c", case.code.format(**names)]
    if case.command:
        words = ["-m", "dsv4lab", *shlex.split(case.command.format(**names))]
    with tempfile.TemporaryDirectory() as workspace:
        shutil.copytree(inputs / case.outputs, Path(workspace, "outputs"))
        env = os.environ | {"PYTHONPATH": str(checkout), "REPRO_DIR": workspace}
        argv = [sys.executable, "-c", MEASURE, sys.executable, *words]
        done = subprocess.run(argv, env=env, cwd=workspace, capture_output=True, text=True)
    status, seconds, mebibytes = done.stdout.splitlines()[-1].split()
    if status not in ("0", "1", "3") or "Traceback" in done.stderr:  # those three are verdicts
        if checkout != ROOT:
            return math.nan, math.nan  # it may lack this command or option
        raise SystemExit(f"{case.name} broke:\n{done.stderr}")
    return float(seconds), float(mebibytes)


def row(case: Case, checkouts: list[Path], repeats: int, inputs: Path, names: dict) -> str:
    taken = {checkout: [] for checkout in checkouts}
    for _ in range(repeats):
        for checkout in checkouts:
            taken[checkout].append(measure(case, checkout, inputs, names))
    cells = [case.name]
    for pairs in taken.values():
        seconds, mebibytes = zip(*pairs, strict=True)
        cells += [f"{statistics.median(seconds):.2f}", f"{max(mebibytes):.0f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout")
    parser.add_argument("--only", default="", help="run the cases whose name has this")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    checkouts = [ROOT]
    titles = ["Case", "CPU s", "Peak MiB"]
    if options.against:
        checkouts.append(options.against.resolve())
        titles += ["The other's CPU s", "Its peak MiB"]
    for checkout in checkouts:
        subprocess.run([sys.executable, "-m", "compileall", "-q", checkout / "dsv4lab"], check=True)
    names = {"root": ROOT, "vllm": wheels.vllm("0.20.1"), "gfx942": "patches.gpu=gfx942"}
    names["url"] = FakeModel().start().url
    with tempfile.TemporaryDirectory() as folder:
        names["inputs"] = inputs = Path(folder)
        write_inputs(inputs)
        write_runs(inputs)
        print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
        for case in CASES:
            if options.only in case.name:
                print(row(case, checkouts, options.repeats, inputs, names), flush=True)


if __name__ == "__main__":
    main()
