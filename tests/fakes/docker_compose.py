#!/usr/bin/env python
"""Reads a compose file as Docker would, and runs the fake engine in the container's place."""

import os
import sys
from pathlib import Path

import yaml

compose, verb = Path(sys.argv[2]), sys.argv[3]
with compose.with_name("calls").open("a") as calls:
    print(verb, file=calls)
if verb == "up":
    service = yaml.safe_load(compose.read_text())["services"]["inference"]
    model, *flags = service["command"]
    source = next(mount["source"] for mount in service["volumes"] if mount["target"] == model)
    port = service["ports"][0].split(":")[1]
    entry = ["-m", "vllm.entrypoints.openai.api_server", "--model", source, *flags, "--port", port]
    os.execv(sys.executable, [sys.executable, *entry])
