"""An OpenAI-compatible server that a test can make misbehave."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = re.compile(r"[A-Z]+_\d{4}_[A-Z]+")
TEMPLATE_TOKENS = 7


def count_words(text):
    return len(re.findall(r"[A-Za-z]{1,6}|\S", text))


def find_keys(prompt):
    if "capital of France" in prompt:
        return "Paris"
    if "17 x 23" in prompt:
        return "391"
    return " ".join(KEY.findall(prompt)) or "I do not know."


def use_a_tool(prompt):
    """The right reply in one case of the suite two_turn, or else None."""
    if prompt.endswith("What is the code of locker 12?"):
        function = {"name": "get_locker_code", "arguments": '{"locker": 12}'}
        return {"content": "", "tool_calls": [{"index": 0, "id": "c1", "function": function}]}
    return "It is 4826." if prompt.endswith("4826") else None


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class FakeServer(ThreadingHTTPServer):
    """`answer(prompt)` gives text, or a dict of content, reasoning, finish, status, raw."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port=0, answer=find_keys, count=count_words, tokenize=True, limit=None):
        super().__init__(("127.0.0.1", port), Handler)
        self.answer, self.count, self.tokenize, self.limit = answer, count, tokenize, limit
        self.model, self.key, self.others = "fake", None, []
        self.sees_tools = False
        self.drafts = False  # whether /metrics shows accepted drafts
        self.started = None  # its process's start time, as /metrics gives it
        self.routes = {}  # further POST routes, each a function to call
        self.observer = None  # is called with a request and its usage, before the reply
        self.canary = None  # answers a request for its needles' logprobs with a whole body
        self.requests, self.seen = [], set()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def start(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def handle_error(self, request, client_address):
        pass  # a client that gives up is part of many tests


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def begin(self, status, kind="application/json", headers=None):
        self.send_response(status)
        for header in (headers or {}).items():
            self.send_header(*header)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def reply(self, status, body, headers=None):
        if self.server.observer and "usage" in body:
            self.server.observer(self.asked, body["usage"])
        self.begin(status, headers=headers)
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.reply(401, {"error": "Unauthorized"})
        if self.path == "/health":
            return self.reply(200, {})
        if self.path == "/metrics" and self.server.canary:
            self.begin(200, "text/plain")
            return self.wfile.write(self.server.canary.metrics().encode())
        if self.path == "/metrics" and self.server.drafts:
            self.begin(200, "text/plain")
            count = len(self.server.requests)
            lines = (f"vllm:spec_decode_num_{n}_tokens {count}\n" for n in ("draft", "accepted"))
            return self.wfile.write("".join(lines).encode())
        if self.path == "/metrics" and self.server.started:
            self.begin(200, "text/plain")
            return self.wfile.write(f"process_start_time_seconds {self.server.started}\n".encode())
        if self.path != "/v1/models":
            return self.reply(404, {"detail": "Not Found"})
        card = {"id": self.server.model, "max_model_len": self.server.limit}
        return self.reply(200, {"data": [card, *({"id": name} for name in self.server.others)]})

    def do_POST(self):
        server = self.server
        if self.path.endswith("_profile"):
            return (
                self.reply(200, server.routes[self.path]())
                if server.routes
                else self.reply(404, {})
            )
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, body))
        self.asked = body
        prompt = body.get("prompt") or "".join(map(text_of, body["messages"]))
        whole_prompt = str(prompt)
        prompt = prompt if isinstance(prompt, str) else " x" * len(prompt)  # token ids
        if server.canary and prompt in server.canary.prompts and body.get("logprobs"):
            return self.reply(200, server.canary(body))
        tokens = server.count(prompt) + TEMPLATE_TOKENS * ("messages" in body)
        tokens += 10 * len(body.get("tools", ())) * server.sees_tools
        if self.path == "/tokenize":
            return self.reply(200, {"count": tokens}) if server.tokenize else self.reply(403, {})
        if server.limit and tokens + body["max_tokens"] > server.limit:
            message = f"This model's maximum context length is {server.limit} tokens."
            return self.reply(400, {"error": {"message": message}})
        said = server.answer(prompt)
        said = {"content": said} if isinstance(said, str) else dict(said)
        if "raw" in said:
            self.begin(said.get("status", 200), "text/event-stream")
            for piece in said["raw"]:
                self.wfile.write(piece)
                time.sleep(said.get("gap_s", 0))
            return None
        if "status" in said:
            error = {"error": {"message": said.get("content", "broken")}}
            return self.reply(said["status"], error, said.get("headers"))
        usage = {
            "prompt_tokens": tokens,
            "completion_tokens": body["max_tokens"] if said.get("finish") == "length" else 1,
            "prompt_tokens_details": {
                "cached_tokens": (tokens - 1) * (whole_prompt in server.seen)
            },
        }
        server.seen.add(whole_prompt)
        finish = said.pop("finish", "stop")
        text = {"delta" if body.get("stream") else "message": said}
        choice = (text if "messages" in body else {"text": said["content"]}) | {
            "index": 0,
            "finish_reason": finish,
        }
        whole = {"choices": [choice], "usage": usage}
        if not body.get("stream"):
            return self.reply(200, whole)
        self.begin(200, "text/event-stream")
        return self.wfile.write(f"data: {json.dumps(whole)}\n\ndata: [DONE]\n\n".encode())
