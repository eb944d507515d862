"""A server that behaves like a language model, and can go wrong in the ways that real ones have.

It finds needles, answers the gates, calls tools, writes JSON and prose that never repeats, and
gives logprobs that depend on the text so far alone. A `fault` gets each request as an `Asked`, and
may change its reply. servers.py has ready-made servers, faulty and healthy.
"""

import copy
import json
import re
import threading
import time
import zlib
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from random import Random

import yaml
from fake_server import KEY, TEMPLATE_TOKENS, FakeServer, Handler

TOKEN = re.compile(r"\s*(?:[A-Za-z]{1,7}|\S)")
VOCABULARY = [f" {a}{b}{c}" for a in "bdfglmnprst" for b in ("a", "ee", "i", "oo") for c in "dlnt"]
FACTS = {"capital of France": "Paris", "17 x 23": "391"}
ASKS_FOR_A_KEY = re.compile("retrieval key|检索口令")
PLACE = re.compile(r"key for the (\w+)\?|(\w\w)的秘密检索口令是什么")
SUITES = Path(__file__).parents[2] / "dsv4lab" / "experiments" / "tool_calls"
THOUGHT_TOKENS = 90  # more than a short answer's usual limit
DEFAULT_MAX_TOKENS = 256


def tokens_of(text):
    return TOKEN.findall(text)


@lru_cache(maxsize=1 << 14)
def _drawn(state):
    rng = Random(state)
    return [(word, rng.uniform(-1, 0)) for word in rng.sample(VOCABULARY, 5)]


def likeliest(before, weights=0):
    """Five tokens and their logprobs, after these tokens. Other `weights` move them a little."""
    drawn = _drawn(zlib.crc32(f"{len(before)}{before[-3:]}".encode()))
    return {word: -0.4 - 1.3 * n + weights * shift for n, (word, shift) in enumerate(drawn)}


def _first_choice(allowed):
    """One right value, from a case's lists of those that are right."""
    if isinstance(allowed, dict):
        return {name: _first_choice(choices[0]) for name, choices in allowed.items()}
    return list(map(_first_choice, allowed)) if isinstance(allowed, list) else allowed


@cache
def right_calls():
    """For each question of the shipped suites, the tool's name and its arguments."""
    calls = {}
    for suite in (*SUITES.glob("two_turn.yaml"), *SUITES.glob("agent.yaml")):
        for case in yaml.safe_load(suite.read_text())["cases"].values():
            ((name, allowed),) = case["call"].items()
            calls[case["ask"]] = name, _first_choice(allowed)
    return calls


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


@dataclass
class Asked:
    body: dict
    prompt: str  # the text of every message
    tokens: int
    cached: bool
    others: list  # the prompts that were in flight beside it
    rng: Random
    used: int = 0  # the tokens that went through the cache before it
    thinks: bool = False
    weights: float = 0
    thought: list = field(default_factory=list)
    said: list = field(default_factory=list)
    top: list = field(default_factory=list)
    calls: list = field(default_factory=list)  # each a name and its arguments as text
    finish: str = "stop"
    status: int = 200
    message: str = "it broke"

    @property
    def sampled(self):
        return self.body.get("temperature", 1) > 0

    @property
    def streams(self):
        return len(self.others) + 1

    @property
    def streamed(self):
        return bool(self.body.get("stream"))

    @property
    def roles(self):
        """Empty for a completion."""
        return [message["role"] for message in self.body.get("messages", ())]

    @property
    def limit(self):
        given = self.body.get("max_tokens") or self.body.get("max_completion_tokens")
        return given or DEFAULT_MAX_TOKENS

    def fill(self, token, after=0):
        """Repeat a token up to the limit."""
        self.said = (self.said[:after] + [token] * self.limit)[: self.limit]
        self.calls, self.finish = [], "length"

    def go_on(self, count):
        """Write prose after what was said, until that has so many tokens."""
        before = tokens_of(self.prompt) + self.said
        while len(self.said) < count:
            self.top.append(top := likeliest(before, self.weights))
            before.append(self.rng.choice([*top]) if self.sampled else max(top, key=top.get))
            self.said.append(before[-1])

    def visible(self):
        """What a client can judge. One token of text shows nothing, so it is left out."""
        text = "".join(self.thought), "".join(self.said), self.calls, self.finish
        top = self.top if self.body.get("logprobs") else None
        return copy.deepcopy((self.status, self.tokens, text if self.limit > 1 else None, top))


class FakeModel(FakeServer):
    """The class's attributes are habits. Set them on a server, or give them as keywords."""

    thinks = "if asked"  # or "always", "never", "unless disabled" (by a top-level `thinking`)
    reasoning_field = "reasoning"  # None leaves the reasoning in the content, up to </think>
    known_fields = None  # it refuses any other
    refusal = "Unrecognized request argument supplied: {}"
    offers_completions = offers_tools = calls_tools = echoes = reports_cache = caches = True
    wants_reasoning_back = False
    tokenize_status = 403  # where it has no /tokenize
    weights, noise = 0, 0.0
    accepts = None  # the share of drafts, in /metrics
    patience_s = 0  # how long a streamed request waits for others. With a fault, 0.04
    started = None  # process_start_time_seconds, in /metrics
    counts_tokens = False  # in /metrics: those served, and those that hit the cache

    def __init__(self, fault=None, seed=0, *, ends_after=None, logprobs=True, **options):
        habits = {name: options.pop(name) for name in list(options) if name in vars(FakeModel)}
        super().__init__(count=lambda text: len(tokens_of(text)), **options)
        self.RequestHandlerClass = ModelHandler
        self.fault, self.rng, self.ends_after = fault, Random(seed), ends_after
        self.logprobs, self.drafted = logprobs, 0
        self.prefilled = self.written = self.hits = 0  # tokens. A cache hit is no prefill
        self.faults_shown = 0  # the replies that `fault` changed
        self.flying, self.lock, self.patience_s = {}, threading.Lock(), 0.04 if fault else 0
        vars(self).update(habits)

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

    def will_think(self, body):
        if "messages" not in body or self.thinks == "never":
            return False
        if self.thinks == "unless disabled":
            return body.get("thinking", {}).get("type") != "disabled"
        return self.thinks == "always" or bool(body.get("chat_template_kwargs", {}).get("thinking"))

    def objection(self, body):
        """Why it refuses a request with HTTP 400, if it does."""
        if self.known_fields and (unknown := sorted(body.keys() - self.known_fields)):
            return self.refusal.format(unknown[0])
        if body.get("tools") and not self.offers_tools:
            return '"auto" tool choice requires --enable-auto-tool-choice to be set'
        if self.wants_reasoning_back and self.will_think(body):
            turns = [message for message in body["messages"] if message.get("tool_calls")]
            if not all("reasoning_content" in turn for turn in turns):
                return "Missing `reasoning_content` field in the assistant message"
        return None

    def write(self, asked):
        if asked.thinks:
            asked.thought = asked.rng.choices(VOCABULARY, k=min(THOUGHT_TOKENS, asked.limit))
        room = asked.limit - len(asked.thought)
        if self.calls_tools and (call := self.call_for(asked)):
            asked.calls, asked.finish = ([call], "tool_calls") if room else ([], "length")
        elif (answer := self.answer_for(asked)) is not None:
            asked.said = tokens_of(answer)[:room]
            asked.finish = "stop" if len(tokens_of(answer)) <= room else "length"
        else:
            natural = room if asked.body.get("ignore_eos") else min(self.ends_after or room, room)
            asked.go_on(natural)
            asked.finish = "length" if natural == room else "stop"

    def call_for(self, asked):
        offered = {t["function"]["name"]: t["function"] for t in asked.body.get("tools", ())}
        if not offered or asked.roles[-1] == "tool" or asked.body.get("tool_choice") == "none":
            return None
        question = text_of(asked.body["messages"][-1])
        for ask, (name, arguments) in right_calls().items():
            if question.endswith(ask) and name in offered:
                return name, json.dumps(arguments)
        for name, tool in offered.items():  # "Call NAME with KEY"
            if name in question and (key := KEY.search(asked.prompt)):
                return name, json.dumps(dict.fromkeys(tool["parameters"]["properties"], key[0]))
        return None

    def answer_for(self, asked):
        """The answer to a question that it knows. None where it is to write prose."""
        messages = asked.body.get("messages", ())
        questions = [text_of(m) for m in messages if m["role"] == "user"] or [asked.prompt]
        question, keys = questions[-1][-160:], KEY.findall(asked.prompt)
        if asked.roles[-1:] == ["tool"]:
            return f"It is {text_of(messages[-1])}."
        if shape := asked.body.get("response_format"):
            names = shape.get("json_schema", {}).get("schema", {}).get("properties", ["key"])
            return json.dumps(dict.fromkeys(names, keys[0] if keys else "Paris"))
        if keys and ASKS_FOR_A_KEY.search(question[-80:]):
            if place := PLACE.search(question):
                needle = rf'{place[1] or place[2]}(?: is|的秘密检索口令是) "({KEY.pattern})'
                return f'{re.search(needle, asked.prompt)[1]}".'
            return '", "'.join(keys if re.search("three|三个", question) else keys[:1]) + '".'
        return next((answer for fact, answer in FACTS.items() if fact in question), None)


class ModelHandler(Handler):
    def do_GET(self):
        server, lines = self.server, []
        if server.accepts is not None:
            accepted = server.drafted * server.accepts
            lines.append(f"vllm:spec_decode_num_draft_tokens_total {server.drafted}")
            lines.append(f"vllm:spec_decode_num_accepted_tokens_total {accepted}")
        if server.started is not None:
            lines.append(f"process_start_time_seconds {server.started}")
        if server.counts_tokens:
            lines.append(f"vllm:prefix_cache_hits_total {server.hits}")
            lines.append(f"vllm:prompt_tokens_total {server.prefilled}")
            lines.append(f"vllm:generation_tokens_total {server.written}")
        if self.path != "/metrics" or not lines:
            return super().do_GET()
        self.begin(200, "text/plain")
        return self.wfile.write("".join(f"{line}\n" for line in lines).encode())

    def refuse(self, status, message):
        return self.reply(status, {"error": {"message": message}})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        is_chat = "messages" in body
        if not (is_chat or "prompt" in body):
            return self.refuse(404, "Not Found")
        prompt = "\n".join(map(text_of, body["messages"])) if is_chat else body["prompt"]
        prompt = prompt if isinstance(prompt, str) else " x" * len(prompt)  # token ids
        tokens = server.count(prompt) + TEMPLATE_TOKENS * is_chat
        tokens += server.count(json.dumps(body["tools"])) if body.get("tools") else 0
        if self.path == "/tokenize" and server.tokenize:
            return self.reply(200, {"count": tokens})
        if self.path == "/tokenize":
            return self.reply(server.tokenize_status, {})
        server.requests.append((self.path, body))
        if not (is_chat or server.offers_completions):
            return self.refuse(404, "Not Found")
        if objection := server.objection(body):
            return self.refuse(400, objection)
        thinks = server.will_think(body)
        if thinks and server.thinks == "unless disabled":
            body = body | {"temperature": 1}
        rng = Random(body.get("seed") or server.rng.random())
        asked = Asked(body, prompt, tokens, False, [], rng, thinks=thinks, weights=server.weights)
        if server.limit and tokens + asked.limit > server.limit:
            return self.refuse(400, "This model's maximum context length...")
        asked.others = server.beside(prompt, asked.streamed or body.get("logprobs"))
        self.generate(asked)
        if asked.status != 200:
            return self.refuse(asked.status, asked.message)
        return self.send_stream(asked) if asked.streamed else self.send_whole(asked)

    def generate(self, asked):
        server = self.server
        with server.lock:
            asked.cached = server.caches and asked.prompt in server.seen and asked.tokens > 64
            asked.used = server.prefilled + server.written
            server.seen.add(asked.prompt)
            server.hits += asked.tokens * asked.cached
            server.prefilled += 0 if asked.cached else asked.tokens
        server.write(asked)
        with server.lock:
            server.drafted += len(asked.said)
            server.written += len(asked.thought) + len(asked.said)
        if server.fault:
            right = asked.visible()
            server.fault(asked)
            with server.lock:
                server.faults_shown += asked.visible() != right

    def usage(self, asked):
        written = len(asked.thought) + len(asked.said) + 8 * len(asked.calls)
        usage = {"prompt_tokens": asked.tokens, "completion_tokens": written}
        if self.server.reports_cache:
            usage["prompt_tokens_details"] = {"cached_tokens": (asked.tokens - 1) * asked.cached}
        return usage

    def parts(self, asked):
        """The reply as a chat's deltas, of a few tokens each."""

        def pieces(name, tokens):
            size = max(len(tokens) // 4, 4)
            return [{name: "".join(tokens[at : at + size])} for at in range(0, len(tokens), size)]

        parts = pieces(self.server.reasoning_field or "content", asked.thought)
        if asked.thought and not self.server.reasoning_field and (asked.said or asked.calls):
            parts.append({"content": "</think>"})
        calls = [
            {"index": n, "id": f"c{n}", "type": "function", "function": {"name": f, "arguments": a}}
            for n, (f, a) in enumerate(asked.calls)
        ]
        return parts + pieces("content", asked.said) + [{"tool_calls": calls}] * bool(calls)

    def send_whole(self, asked):
        message = {"content": ""}
        for part in self.parts(asked):
            for name, value in part.items():
                message[name] = message[name] + value if name in message else value
        choice = {"message": message} if asked.roles else {"text": message["content"]}
        choice["finish_reason"] = asked.finish
        if asked.body.get("logprobs") and self.server.logprobs:
            choice["logprobs"] = self.logprobs(asked)
        return self.reply(200, {"choices": [choice], "usage": self.usage(asked)})

    def send_stream(self, asked):
        parts = self.parts(asked) or [{"content": ""}]
        choices = [{"delta": part} if asked.roles else {"text": part["content"]} for part in parts]
        choices[-1]["finish_reason"] = asked.finish
        events = [{"choices": [choice]} for choice in choices]
        if asked.body.get("stream_options"):
            events.append({"choices": [], "usage": self.usage(asked)})
        self.begin(200, "text/event-stream")
        lines = [*map(json.dumps, events), "[DONE]"]
        return self.wfile.write("".join(f"data: {line}\n\n" for line in lines).encode())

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
