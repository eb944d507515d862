"""Stands in for the trial of the kernels on a GPU. FAKE_TRIAL maps kernel@tokens to its fate."""

import json
import os
import sys
import time
from pathlib import Path

fates = json.loads(os.environ.get("FAKE_TRIAL", "{}"))
if "start" in fates:
    sys.exit("ImportError: libamdhip64.so.7")
for job in json.loads(Path(sys.argv[-1]).read_text()):
    fate = fates.get(f"{job['kernel']}@{job['tokens']}", "on")
    print(f"no end of line, {job['mark']}null", flush=True)
    with Path(os.environ["FAKE_TRIED"]).open("a") as tried:
        print(job["kernel"], job["tokens"], file=tried)
    if fate == "crash":
        sys.exit(f"Memory access fault by GPU node-1. {os.environ.get('HF_TOKEN', '')}")
    if fate == "hang":
        print(os.environ["HF_TOKEN"], flush=True)
        time.sleep(600)
    row = {"status": fate, "current_ms": 2.0, "ms": 0.5, "error": 0.003, "tile": job["tiles"][0]}
    print(job["mark"] + json.dumps(row), flush=True)
