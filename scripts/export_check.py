"""Checks on real vLLM that an exported stack answers as the workbench's own server does.

    .venv/bin/python scripts/export_check.py    # after `dsv4lab setup cpu`; three starts

The profile is `cpu`, with a diff that changes the logits and a config override. The export of
plain `cpu` is the control: it must answer otherwise. Exits 1 if either does not hold.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dsv4lab import profile
from dsv4lab.base import processes
from dsv4lab.client.endpoint import connect
from dsv4lab.errors import Failed
from dsv4lab.lab import Lab
from dsv4lab.report import export
from dsv4lab.runs import Run
from dsv4lab.server import engines, weights

DIFF = """--- a/vllm/model_executor/models/llama.py
+++ b/vllm/model_executor/models/llama.py
@@ -121,2 +121,2 @@
         x, _ = self.down_proj(x)
-        return x
+        return x * 1.05
"""
PROMPTS = ["The capital of France is", "Count to twenty: 1, 2,", "def fibonacci(n):"]


def answers(endpoint):
    replies = [endpoint.ask(prompt, 12, "completion", logprobs=3) for prompt in PROMPTS]
    return [(reply.text, reply.logprobs["top_logprobs"]) for reply in replies]


def answers_of_the_export(loaded, folder):
    """Start it by its script, in a bare shell whose Python cannot import the workbench."""
    export.write(loaded, folder)
    port = processes.claim_port("127.0.0.1", None)
    mark = secrets.token_hex(8)
    env = processes.marked(mark) | {
        "PATH": "/usr/bin:/bin",
        "HOME": str(folder.parent),
        "PYTHON": engines.require(loaded.engine),
        "MODEL_DIR": str(weights.location(loaded.model)),
        "PORT": str(port),
    }
    importing = [env["PYTHON"], "-c", "import dsv4lab"]
    if not subprocess.run(importing, env=env, cwd=folder, capture_output=True).returncode:
        sys.exit("The engine's interpreter has dsv4lab, so this would show nothing.")
    log = folder.with_suffix(".log")
    with log.open("w") as output:
        server = subprocess.Popen(folder / "start.sh", env=env, stdout=output, stderr=output)
    try:
        while server.poll() is None:
            with contextlib.suppress(Failed):
                return answers(connect(f"http://127.0.0.1:{port}"))
            time.sleep(1)
        sys.exit(log.read_text())
    finally:
        processes.end(mark, None, 5)


def main(scratch):
    os.environ["DSV4LAB_OUT"] = str(scratch / "outputs")
    (scratch / "mine.diff").write_text(DIFF)
    changes = {"patches.files": str(scratch / "mine.diff"), "model.overrides.rms_norm_eps": 1e-4}
    patched = profile.load("cpu", changes)
    lab = Lab(Run.create(patched), patched)
    try:
        ours = answers(lab.endpoint)
    finally:
        lab.release()
    same = {}
    for name, loaded in (("patched", patched), ("plain", profile.load("cpu"))):
        theirs = answers_of_the_export(loaded, scratch / name)
        same[name] = sum(a == b for a, b in zip(ours, theirs, strict=True))
        print(f"The {name} export: the same text and logprobs for {same[name]} of {len(PROMPTS)}.")
    return same != {"patched": len(PROMPTS), "plain": 0}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
