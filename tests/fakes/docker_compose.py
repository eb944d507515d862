#!/usr/bin/env python
"""Reads a compose file as Docker would, and runs the fake engine in the container's place."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import yaml

compose, verb = Path(sys.argv[2]), sys.argv[3]
with compose.with_name("calls").open("a") as calls:
    print(verb, file=calls)
if verb == "up":
    service = yaml.safe_load(compose.read_text())["services"]["inference"]
    model, *flags = service["command"]
    root = Path(tempfile.mkdtemp(dir=compose.parent))
    for mount in (mount for mount in service["volumes"] if mount["type"] == "bind"):
        source, target = compose.parent / mount["source"], root / mount["target"].lstrip("/")
        if not source.exists():
            sys.exit(f"bind source path does not exist: {source}")
        if mount["target"].startswith(model):
            target.parent.mkdir(exist_ok=True)
            if source.is_dir():  # as in a container, its links may dangle
                shutil.copytree(source, target, symlinks=True)
            else:
                shutil.copy(source, target)
    source = root / model.lstrip("/")
    os.environ.update({k: v for k, v in service["environment"].items() if v is not None})
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent)
    port = service["ports"][0].split(":")[1]
    entry = ["-m", "vllm.entrypoints.openai.api_server", "--model", source, *flags, "--port", port]
    os.execv(sys.executable, [sys.executable, *entry])
