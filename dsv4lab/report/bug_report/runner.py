"""The body of every repro.py: it sends the requests, and gives the exit status.

lifting.py copies this code into the script, with all that it uses. So it may use only Python's
standard library, and such functions of the workbench as do the same. It must run on Python 3.10.
"""

import argparse
import json
import os
import re
import socket
import ssl
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import NamedTuple
from urllib.parse import urlsplit

from dsv4lab.base.files import Json
from dsv4lab.client import metrics
from dsv4lab.client.dialect import THINKING_ROOM
from dsv4lab.client.reply import Reply, content_of, split_thinking, usage_of

GONE = 0
STILL_THERE = 1
CANNOT_TELL = 3
OPTIONAL_FIELDS = ("cache_salt", "stream_options", "seed", "top_k")
OF_A_PROXY = (502, 503, 504)
CACHE_HITS = ("prefix_cache_hits", "external_prefix_cache_hits")
CONDITIONS = ("needs_cache_hit", "needs_speculation", "needs_drafts")  # keys of a plan


class CannotTell(Exception):
    """The server was not examined."""


class Refused(CannotTell):
    """The server did not take a request."""


class Lost(Exception):
    """A request crashed the server, or got an error or no answer."""


class Wrong(NamedTuple):
    why: str
    is_certain: bool = True  # a sound model, too, misses a fact now and then


@dataclass
class Server:
    url: str
    timeout_s: float
    model: str = ""

    def call(self, path: str, body: Json | None = None) -> str:
        address = urlsplit(self.url)
        kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
        connection = kind(address.netloc, timeout=self.timeout_s if body else 30)
        headers = {"Content-Type": "application/json"}
        if secret := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = "Bearer " + secret.strip()
        try:
            data = json.dumps(body) if body else None
            connection.request("POST" if body else "GET", address.path + path, data, headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        except (socket.gaierror, ssl.SSLError) as error:
            raise CannotTell(f"{self.url} cannot be reached: {error}") from None
        except (OSError, HTTPException) as error:
            raise Lost(f"no answer from {path}: {error!r}") from None
        finally:
            connection.close()
        if response.status == 200:
            return text
        problem = f"HTTP {response.status} from {path}: {text[:300]!r}"
        if response.status in OF_A_PROXY:
            raise CannotTell(problem)
        if response.status >= 500 or "not JSON compliant" in text:  # so vLLM reports a NaN
            raise Lost(problem)
        raise (Refused if response.status in (400, 422) else CannotTell)(problem)

    def ask(self, body: Json) -> Reply:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = {"model": self.model} | body
        reply = read_reply(self.call_with_what_it_takes(path, body), bool(body.get("stream")))
        if reply.finish_reason == "length" and reply.reasoning and not reply.text.strip():
            body["max_tokens"] += THINKING_ROOM
            reply = read_reply(self.call(path, body), bool(body.get("stream")))
        return reply

    def call_with_what_it_takes(self, path: str, body: Json) -> str:
        """Takes optional fields out of a refused body one by one, first any that is named."""
        optional = [name for name in OPTIONAL_FIELDS if name in body]
        if body.get("chat_template_kwargs") == {"thinking": False}:
            optional.append("chat_template_kwargs")
        while True:
            try:
                return self.call(path, body)
            except Refused as error:
                if not optional:
                    raise
                named = [name for name in optional if name in str(error)]
                name = (named or optional)[0]
                optional.remove(name)
                del body[name]

    def counters(self) -> dict[str, float]:
        """What /metrics shows. Nothing if it cannot be read."""
        try:
            return metrics.parse(self.call("/metrics"))
        except (CannotTell, Lost):
            return {}


class Asked(NamedTuple):
    server: Server
    body: Json
    expect: Json
    reply: Reply

    @property
    def prompt(self) -> str:
        texts = [content_of(message)[0] for message in self.body.get("messages", ())]
        return "\n".join(texts) or str(self.body["prompt"])


Judge = Callable[[list[Asked]], Iterable[Wrong]]  # gets the replies of one try


def read_reply(text: str, is_streamed: bool) -> Reply:
    events = re.findall(r"(?m)^data: ?(\{.*)$", text) if is_streamed else [text]
    said = thought = ""
    calls: dict[int, Json] = {}
    facts: Json = {}
    for event in map(json.loads, events):
        if event.get("error"):
            raise Lost(f"an error within the reply: {str(event['error'])[:300]!r}")
        if event.get("usage"):
            facts |= usage_of(event)
        for choice in event["choices"][:1]:
            message = (
                choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
            )
            more_said, more_thought = content_of(message)
            said += more_said
            thought += more_thought
            for number, part in enumerate(message.get("tool_calls") or ()):
                call = calls.setdefault(part.get("index", number), {"name": "", "arguments": ""})
                for name in call:
                    call[name] += (part.get("function") or {}).get(name) or ""
            facts |= {
                name: choice[name] for name in ("finish_reason", "logprobs") if choice.get(name)
            }
    if facts.get("finish_reason") in (None, "abort", "error"):
        raise Lost(f"a reply that did not finish: {text[-300:]!r}")
    said, thought = split_thinking(said, thought)
    return Reply(said, thought, [{"function": call} for call in calls.values()], **facts)


def one_try(server: Server, plan: Json) -> list[Asked]:
    """Send the rounds in order, and the requests of a round at once."""
    salt = uuid.uuid4().hex  # so that the prefix cache holds nothing of an earlier try

    def send(index: int, all_are_ready: threading.Barrier) -> Asked:
        request = plan["requests"][index]
        body = request["body"] | {"cache_salt": salt + request["body"].get("cache_salt", "")}
        if plan.get("renumber"):  # for a server that ignores the salt
            serial = str(int(salt, 16) % 900_000 + 100_000)
            field = "messages" if "messages" in body else "prompt"
            body[field] = json.loads(re.sub(r"\b\d{6}\b", serial, json.dumps(body[field]), count=1))
        all_are_ready.wait(60)
        return Asked(server, body, request["expect"], server.ask(body))

    asked: list[Asked] = []
    for indexes in plan["rounds"]:
        barrier = threading.Barrier(len(indexes))
        with ThreadPoolExecutor(len(indexes)) as pool:
            asked += pool.map(send, indexes, [barrier] * len(indexes))
    return asked


def had_a_cache_hit(asked: list[Asked], growth: dict[str, float]) -> bool:
    """By default vLLM's replies do not say, and /metrics counts for all its clients."""
    last = asked[-1]
    if last.reply.cached_tokens is not None:
        return last.reply.cached_tokens > 0
    hits = sum(growth.get(name, 0) for name in CACHE_HITS)
    our_tokens = sum(each.reply.prompt_tokens or 0 for each in asked)
    other_tokens = growth.get("prefix_cache_queries", 0) - our_tokens
    return hits > max(other_tokens, 0)


def require_conditions(asked: list[Asked], plan: Json, before: dict[str, float]) -> None:
    """Right answers prove nothing unless they were given as the wrong ones were."""
    after = asked[-1].server.counters() if before else {}
    growth = metrics.growth_between(before, after)
    if plan.get("needs_cache_hit") and not had_a_cache_hit(asked, growth):
        raise CannotTell(
            "the fault needs a hit in the prefix cache, and neither the reply nor /metrics shows "
            "that this request had one. With --enable-prompt-tokens-details, vLLM's replies say"
        )
    if plan.get("needs_speculation") and metrics.ACCEPTED_DRAFTS not in after:
        raise CannotTell("the report's server had speculation, and this one's /metrics shows none")
    if plan.get("needs_drafts") and growth.get(metrics.ACCEPTED_DRAFTS, 0) <= 0:
        raise CannotTell("the fault needs speculation, and /metrics shows no accepted draft")


def choose_model(server: Server, wanted: str, wait_s: float) -> str:
    deadline = time.monotonic() + wait_s
    while True:
        try:
            names = [str(card["id"]) for card in json.loads(server.call("/v1/models"))["data"]]
        except Lost:
            if time.monotonic() >= deadline:
                raise
            time.sleep(1)
            continue
        if wanted in names:
            return wanted
        if len(names) != 1:
            raise CannotTell(f"the server has the models {names}. Choose one with --model")
        print(f"The report is of {wanted!r}, and this server calls its model {names[0]!r}.")
        return names[0]


def examine(server: Server, plan: Json, judge: Judge) -> str | None:
    """What shows that the fault is still there. None if it is gone."""
    misses = []
    doubt = plan.get("blind")
    for number in range(plan["tries"]):
        counters = server.counters() if any(map(plan.get, CONDITIONS)) else {}
        asked = one_try(server, plan)
        try:
            for wrong in judge(asked):
                if wrong.is_certain:
                    return wrong.why
                if number >= plan.get("filling_tries", 0):
                    misses.append(wrong.why)
            require_conditions(asked, plan, counters)
        except CannotTell as error:  # a later try may still show the fault
            doubt = str(error)
        if len(misses) > plan.get("excused_misses", 0):
            return misses[-1]
    if doubt:
        raise CannotTell(doubt)
    if misses:
        print(f"Slips that a sound server has too: {len(misses)}. The last: {misses[-1]}")
    return None


def main(plan: Json, judge: Judge) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--model", default=plan["model"], help="the name that the server lists")
    parser.add_argument("--timeout", type=float, default=plan["timeout_s"], help="seconds a reply")
    parser.add_argument("--wait", type=float, default=0, help="seconds for the server to start")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    url = options.url if "://" in options.url else f"http://{options.url}"
    server = Server(url.rstrip("/").removesuffix("/v1"), options.timeout)
    try:
        server.model = choose_model(server, options.model, options.wait)
        wrong = examine(server, plan, judge)
    except Lost as error:
        wrong = str(error)
        if plan["fault"] not in (("no start", "no answer") if server.model else ("no start",)):
            print(f"Cannot tell: {wrong}")
            return CANNOT_TELL
    except CannotTell as error:
        print(f"Cannot tell: {error}")
        return CANNOT_TELL
    except Exception:  # Python's own exit status would be 1
        print(f"{traceback.format_exc()}Cannot tell: the replies could not be read.")
        return CANNOT_TELL
    if wrong:
        print(f"The fault is there: {wrong}")
        return STILL_THERE
    print(f"The fault did not show. Requests: {plan['tries'] * sum(map(len, plan['rounds']))}.")
    return GONE
