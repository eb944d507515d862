"""A server that behaves like a language model, and can go wrong in the ways that real ones have.

It finds needles, writes prose that never repeats, and gives logprobs that depend on the text so
far alone. A `fault` gets each request as an `Asked`, and may change its reply.
"""

import json
import re
import threading
import time
import zlib
from dataclasses import dataclass, field
from random import Random

from fake_server import KEY, TEMPLATE_TOKENS, FakeServer, Handler

TOKEN = re.compile(r"\s*(?:[A-Za-z]{1,7}|\S)")
VOCABULARY = [f" {a}{b}{c}" for a in "bdfglmnprst" for b in ("a", "ee", "i", "oo") for c in "dlnt"]


def tokens_of(text):
    return TOKEN.findall(text)


def likeliest(before, weights=0):
    """Five tokens and their logprobs, after these tokens. Other `weights` move them a little."""
    rng = Random(zlib.crc32(f"{len(before)}{before[-3:]}".encode()))
    words = rng.sample(VOCABULARY, 5)
    return {w: -0.4 - 1.3 * n + weights * rng.uniform(-1, 0) for n, w in enumerate(words)}


@dataclass
class Asked:
    body: dict
    prompt: str
    tokens: int
    cached: bool
    others: list  # the prompts that were in flight beside it
    rng: Random
    said: list = field(default_factory=list)
    top: list = field(default_factory=list)
    finish: str = "stop"
    status: int = 200
    message: str = "it broke"

    @property
    def sampled(self):
        return self.body.get("temperature", 1) > 0

    @property
    def streams(self):
        return len(self.others) + 1

    def fill(self, token, after=0):
        """Repeat a token up to the limit."""
        self.said = (self.said[:after] + [token] * self.body["max_tokens"])[
            : self.body["max_tokens"]
        ]
        self.finish = "length"


class FakeModel(FakeServer):
    def __init__(self, fault=None, seed=0, *, ends_after=None, logprobs=True, **options):
        super().__init__(count=lambda text: len(tokens_of(text)), **options)
        self.RequestHandlerClass = ModelHandler
        self.fault, self.rng, self.ends_after = fault, Random(seed), ends_after
        self.logprobs, self.echoes, self.weights, self.noise = logprobs, True, 0, 0.0
        self.accepts, self.drafted, self.reports_cache = None, 0, True
        self.flying, self.lock, self.patience_s = {}, threading.Lock(), 0.04 if fault else 0

    def beside(self, prompt, streamed):
        """Wait until no further request comes, and list those that were in flight meanwhile."""
        mine = []
        with self.lock:
            for other, theirs in self.flying.values():
                mine.append(other)
                theirs.append(prompt)
            self.flying[threading.get_ident()] = prompt, mine
        seen = -1
        while streamed and seen < len(mine) < 12 and self.patience_s:
            seen = len(mine)
            time.sleep(self.patience_s)
        with self.lock:
            del self.flying[threading.get_ident()]
        return mine

    def write(self, asked):
        limit, before = asked.body["max_tokens"], tokens_of(asked.prompt)
        if "retrieval key" in asked.prompt[-80:]:
            asked.said = tokens_of(f'{KEY.search(asked.prompt)[0]}".')
            return
        natural = limit if asked.body.get("ignore_eos") else min(self.ends_after or limit, limit)
        for _ in range(natural):
            asked.top.append(top := likeliest(before, self.weights))
            before.append(asked.rng.choice([*top]) if asked.sampled else max(top, key=top.get))
            asked.said.append(before[-1])
        asked.finish = "length" if natural == limit else "stop"


class ModelHandler(Handler):
    def do_GET(self):
        if self.path != "/metrics" or self.server.accepts is None:
            return super().do_GET()
        counts = {
            "draft": self.server.drafted,
            "accepted": self.server.drafted * self.server.accepts,
        }
        self.begin(200, "text/plain")
        lines = (f"vllm:spec_decode_num_{name}_tokens_total {n}\n" for name, n in counts.items())
        return self.wfile.write("".join(lines).encode())

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body.get("prompt") or body["messages"][0]["content"]
        tokens = server.count(prompt) + TEMPLATE_TOKENS * ("messages" in body)
        if self.path == "/tokenize":
            return self.reply(200, {"count": tokens}) if server.tokenize else self.reply(403, {})
        server.requests.append((self.path, body))
        if server.limit and tokens + body["max_tokens"] > server.limit:
            return self.reply(400, {"error": {"message": "This model's maximum context length..."}})
        rng = Random(body.get("seed") or server.rng.random())
        others = server.beside(prompt, body.get("stream") or body.get("logprobs"))
        asked = Asked(body, prompt, tokens, prompt in server.seen and tokens > 64, others, rng)
        server.seen.add(prompt)
        server.write(asked)
        server.drafted += len(asked.said)
        if server.fault:
            server.fault(asked)
        if asked.status != 200:
            return self.reply(asked.status, {"error": {"message": asked.message}})
        usage = {"prompt_tokens": asked.tokens, "completion_tokens": len(asked.said)}
        if server.reports_cache:
            usage["prompt_tokens_details"] = {"cached_tokens": (tokens - 1) * asked.cached}
        text = "".join(asked.said)
        choice = {"delta" if body.get("stream") else "message": {"content": text}}
        choice = (choice if "messages" in body else {"text": text}) | {
            "finish_reason": asked.finish
        }
        if body.get("logprobs") and server.logprobs:
            choice["logprobs"] = self.logprobs(asked)
        whole = {"choices": [choice], "usage": usage}
        if not body.get("stream"):
            return self.reply(200, whole)
        self.begin(200, "text/event-stream")
        return self.wfile.write(f"data: {json.dumps(whole)}\n\ndata: [DONE]\n\n".encode())

    def logprobs(self, asked):
        server, tokens, tops = self.server, asked.said, asked.top
        if asked.body.get("echo") and server.echoes:
            given = tokens_of(asked.prompt)
            own = [likeliest(given[:at], server.weights) for at in range(1, len(given))]
            tokens, tops = given + tokens, [None, *own, *tops]
        noisy = [
            top and {word: p and p + asked.rng.gauss(0, server.noise) for word, p in top.items()}
            for top in tops
        ]
        return {"tokens": tokens, "top_logprobs": noisy}
