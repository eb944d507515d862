"""Starts like vLLM, with a worker process, and fails in whichever way FAKE_FAULT names."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import fake_trace
from fake_server import KEY, FakeServer, count_words, find_keys, use_a_tool

parser = argparse.ArgumentParser()
for name in (
    "model",
    "served-model-name",
    "port",
    "max-model-len",
    "max-num-seqs",
    "profiler-config",
    "kv-cache-memory-bytes",
):
    parser.add_argument(f"--{name}")
args = parser.parse_known_args()[0]
config = json.loads(Path(args.model, "config.json").read_text())
fault = os.environ.get("FAKE_FAULT")
trigger = Path(os.environ.get("FAKE_TRIGGER", "/nonexistent"))  # holds "die" or "hang"

if fault == "exit" or config.get("index_topk") == int(os.environ.get("FAKE_REFUSED_TOPK", 13)):
    print(
        "ValueError: To serve at least one request with the model's max seq len (8192), (3.25 GiB "
        "KV cache is needed, which is larger than the available KV cache memory (0.5 GiB). "
        "Based on "
        "the available memory, the estimated maximum model length is 1200."
    )
    sys.exit(1)
if fault == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
worker = subprocess.Popen(
    [sys.executable, "-c", "import time; time.sleep(3600)"], start_new_session=True
)
if fault == "never_ready":
    time.sleep(3600)
hung = False
recent = []
CACHED_PROMPTS = int(os.environ.get("FAKE_CACHED_PROMPTS", 10**9))
# As AITER does: with a row for this shape it is faster or slower, and without one it says so.
table = os.environ.get("AITER_CONFIG_GEMM_A8W8_BLOCKSCALE")
tuned = bool(table) and ",1,768,7168," in Path(table).read_text()
load_s = float(os.environ.get("FAKE_TUNED_LOAD_S" if tuned else "FAKE_LOAD_S", 0))
if "FAKE_TUNED_LOAD_S" in os.environ and not tuned:
    missing = (
        "not found tuned config in /x/a8w8_blockscale_tuned_gemm.csv, will use default config!"
    )
    print(f"[aiter] shape is M:1, N:768, K:7168, {missing}")


def watch_worker():
    worker.wait()
    os._exit(0)  # as vLLM's API process does when its engine is gone


if fault != "stubborn":
    threading.Thread(target=watch_worker, daemon=True).start()


def is_repeated(prompt):
    sent = [(body.get("prompt"), body.get("cache_salt")) for _, body in server.requests]
    return sent.count((prompt, sent[-1][1])) > 1


def answer(prompt):
    global hung
    while ") T " in Path(f"/proc/{worker.pid}/stat").read_text():  # it is suspended
        time.sleep(0.05)
    recent.append(prompt)
    if len(recent) > CACHED_PROMPTS:
        server.seen.intersection_update(recent[-CACHED_PROMPTS:-1])
    if KEY.search(prompt) and trigger.exists():
        hung = trigger.read_text() == "hang"
        trigger.unlink()
        if not hung:
            os._exit(1)
    if hung or (fault == "dies_on_needles" and KEY.search(prompt) and os._exit(1)):
        time.sleep(3600)
    time.sleep(float(os.environ.get("FAKE_DELAY_S", 0)) / int(args.max_num_seqs or 1))
    if count_words(prompt) > 1000:  # so that a short request can arrive during it
        time.sleep(float(os.environ.get("FAKE_PREFILL_S", 0)))
    if re.match(r"\d+\.", prompt):  # one of a level of load
        time.sleep(load_s / int(args.max_num_seqs or 1))
    if args.profiler_config and server.requests[-1][1].get("ignore_eos"):
        return {"raw": [b'data: {"choices": []}\n\n'] * 100_000, "gap_s": 0.002}
    if (fault == "wrong_when_tuned" and tuned) and count_words(prompt) > 1500:
        return "KITE_1_ORBIT"
    if fault == "wrong_when_repeated" and is_repeated(prompt):
        return "Lyon"
    if fault == "wrong_in_one_of_twenty" and len(recent) % 20 == 0:
        return "Lyon"
    if called := use_a_tool(prompt):
        return called
    if prompt.endswith("the parcel for Lisbon?"):
        function = {"name": "get_parcel_status", "arguments": '{"city": "Lisbon"}'}
        return {"content": "", "tool_calls": [{"index": 0, "id": "c1", "function": function}]}
    if prompt.endswith("739150"):
        return "It is 739150."
    if prompt.startswith("Repeat this text exactly:"):
        return prompt.partition("\n")[2]
    coverage = 4 * config.get("index_topk", 10**9) / count_words(prompt)
    return find_keys(prompt) if coverage >= 0.5 else "KITE_1_ORBIT"


server = FakeServer(int(args.port), answer, limit=int(args.max_model_len or 0) or None)
server.model = args.served_model_name
server.drafts = "--speculative-config" in sys.argv
if args.profiler_config:
    folder = Path(json.loads(args.profiler_config)["torch_profiler_dir"])
    server.routes["/start_profile"] = dict
    server.routes["/stop_profile"] = lambda: str(fake_trace.as_vllm_writes(folder))
if config.get("expert_dtype"):
    from fake_canary import Canary

    pool_bytes, drafting = int(args.kv_cache_memory_bytes or 0), "--speculative-config" in sys.argv
    server.canary = Canary(config, os.environ.get("FAKE_CANARY", ""), pool_bytes, drafting)
if "FAKE_OBSERVER" in os.environ:
    from fake_observer import Observer

    server.observer = Observer(os.environ["FAKE_OBSERVER"], server.drafts)
# In the order of vLLM's own log, where the drafter loads before the model's loading is summed up.
if "--speculative-config" in sys.argv:
    print("DSpark draft model loaded: 9 params")
print("Loading weights took 1 seconds\nModel loading took 1 GiB\nGPU KV cache size: 9,000 tokens")
print("Maximum concurrency for 9,000 tokens per request: 1.00x\nCreated mmap file")
print("Capturing CUDA graphs (FULL)")
print("INFO:     Application startup complete.")
server.serve_forever()
