"""Answers 200 only while a deployed server is healthy, has passed the gates, and is warm.

Docker's health check and Caddy both ask here. A deployment's entrypoint runs this file as a
script, so it uses the standard library alone.
"""

from __future__ import annotations

import http.client
import json
import os
import random
import re
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

PAUSE_S, RETRY_S, HEALTH_TIMEOUT_S = 1, 30, 4
WARM_UP_ANSWER_TOKENS = 16
UNREACHABLE = (OSError, http.client.HTTPException)


def _ask(url: str, timeout_s: float, body: dict[str, Any] | None = None) -> bytes:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("VLLM_API_KEY", "").strip():
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=timeout_s) as response:
        return bytes(response.read())


def healthy(url: str) -> bool:
    try:
        _ask(f"{url}/health", HEALTH_TIMEOUT_S)
    except UNREACHABLE:
        return False
    return True


def trouble(settings: dict[str, Any]) -> str | None:
    """Ask the gates' questions and then a long prompt, and say what went wrong."""

    def choice(route: str, **body: Any) -> Any:
        url, body = f"{settings['url']}/v1/{route}", body | {"model": settings["model"]}
        return json.loads(_ask(url, settings["timeout_s"], body))["choices"][0]

    try:
        for question in settings["questions"]:
            answer = choice(
                "chat/completions",
                messages=[{"role": "user", "content": question["ask"]}],
                max_tokens=settings["max_tokens"],
                temperature=0,
                chat_template_kwargs={"thinking": False},
            )["message"]["content"]
            alone = rf"(?<![A-Za-z0-9]){re.escape(question['expect'])}(?![A-Za-z0-9]|[.,]\d)"
            right = re.search(alone, answer or "", re.IGNORECASE)
            if not right or re.search(settings["garbled"], answer):
                return f"{question['ask']} -> {str(answer)[:200]!r}"
        if settings["warmup_tokens"]:  # as token ids, so that the length is exact
            count = settings["warmup_tokens"] - WARM_UP_ANSWER_TOKENS
            prompt = random.choices(range(100, 800), k=count)
            choice("completions", prompt=prompt, max_tokens=WARM_UP_ANSWER_TOKENS, ignore_eos=True)
    except (*UNREACHABLE, ValueError, LookupError, TypeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def serve(settings: dict[str, Any]) -> None:
    warm = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200 if warm.is_set() and healthy(settings["url"]) else 503)
            self.end_headers()

        def log_message(self, *arguments: Any) -> None:
            pass

    def warm_up() -> None:
        while not healthy(settings["url"]):
            time.sleep(PAUSE_S)
        while problem := trouble(settings):
            print(f"Taking no traffic, since a gate failed: {problem}", flush=True)
            time.sleep(RETRY_S)
        print("The server is warm, and takes traffic.", flush=True)
        warm.set()

    threading.Thread(target=warm_up, daemon=True).start()
    ThreadingHTTPServer(tuple(settings["listen"]), Handler).serve_forever()


if __name__ == "__main__":
    serve(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
