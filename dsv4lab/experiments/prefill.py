"""Time to the first token: cold, cached, after an eviction, and behind a long prompt."""

import secrets
from collections.abc import Iterator
from statistics import median
from typing import Any, cast

from dsv4lab.client import prompts, stream, traffic
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import hit_cache
from dsv4lab.conclusion import Conclusion, clip, say, tokens_label
from dsv4lab.experiments import Duration, Hook, Json, Lab, needle, stats
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.records import Timing

FIRST, WARM, CACHED = "first after a start", "warm and cold", "cached"
SERVED_FROM = {None: "not reported", False: "recomputed", True: "still in the GPU cache"}


def fresh_prompt(lab: Lab, tokens: int) -> str:
    """A prompt that differs from every earlier one in its first tokens."""
    lab = lab.at({"needle": {"max_tokens": 1, "task": "single"}})
    heading = prompts.WORDS["headings"][lab.profile.needle.language]
    serial = 10**5 + secrets.randbelow(9 * 10**5)
    return needle.prompt(lab, needle.Trial(tokens, 0), heading=heading.format(serial))


def _first_token(endpoint: Endpoint, prompt: str, style: str, tokens: int) -> Json:
    reply = stream.ask(endpoint, [prompt], style, max_tokens=1)[0].unless_truncated(tokens)
    rate = reply.prompt_tokens / reply.ttft_s if reply.ttft_s and reply.prompt_tokens else None
    return reply.record() | {"ttft_s": reply.ttft_s, "prefill_tok_s": rate}


def cold(lab: Lab, question: Json, prepare: Hook = None, kind: str = "prefill") -> Timing:
    """Time a new prompt of `question["target_tokens"]` tokens. A pair asks it a second time."""

    def request(endpoint: Endpoint) -> Json:
        tokens = question["target_tokens"]
        asked = endpoint, fresh_prompt(lab, tokens), lab.profile.needle.style, tokens
        first = _first_token(*asked)
        if kind == "prefill_pair":
            first["again"] = None if first["error"] else _first_token(*asked)
        return first

    return cast(Timing, lab.measure(kind, question, request, prepare=prepare))


def warm_up(lab: Lab, tokens: int) -> Timing:
    """Warm this start of the server. Its first prompt of a size pays for compiling kernels."""
    while True:
        question = {"target_tokens": tokens, "warms": lab.endpoint.start}
        record: Timing = lab.stored("warmup", question) or cold(lab, question, kind="warmup")
        if record["warms"] == lab.endpoint.start:  # or it was replaced meanwhile
            return record


def behind(lab: Lab, question: Json, prepare: Hook = None) -> Timing:
    """Time a short request that is sent just after one of `question["target_tokens"]` tokens."""
    tokens, style = question["target_tokens"], lab.profile.needle.style

    def request(endpoint: Endpoint) -> Json:
        first, second = (f"{secrets.randbelow(10**6)}. Name a colour." for _ in range(2))
        long = fresh_prompt(lab, tokens)
        gap_s = 0.1 + tokens * 4e-6  # until the long one has been tokenized
        (alone,) = stream.ask(endpoint, [first], style, max_tokens=1)
        ahead, waiting = stream.ask(endpoint, [long, second], style, gap_s, max_tokens=1)
        ahead = ahead.unless_truncated(tokens)
        reply = next((each for each in (alone, waiting, ahead) if each.failure), waiting)
        overlapped = waiting.sent < ahead.sent + (ahead.ttft_s or 0)
        return reply.record() | {
            "ttft_s": waiting.ttft_s if overlapped and not reply.failure else None,
            "alone_ttft_s": alone.ttft_s,
            "long_ttft_s": ahead.ttft_s,
            "prompt_tokens": ahead.prompt_tokens,
            "cached_tokens": ahead.cached_tokens,
            "seconds": ahead.seconds,
        }

    return cast(Timing, lab.measure("isolation", question, request, prepare=prepare))


def by_state(lab: Lab) -> Frame:
    """Time a prefill in three states: first after a start, warm and cold, and cached.

    The first is the launch's warm-up, unless `load.restart_for_prefill` is set.
    """
    settings, records = lab.profile.load, lab.run.records
    if not (tokens := settings.prefill_tokens):
        return to_frame([])
    restart = settings.restart_for_prefill and lab.profile.launches
    lab = lab.target(fresh=restart)
    first = cold(lab, {"target_tokens": tokens, "restarted": restart}, kind="warmup")
    questions = [{"target_tokens": tokens, "repeat": n} for n in range(settings.prefill_repeats)]
    pairs = [cold(lab, question, kind="prefill_pair") for question in questions]
    started = {launch["start"] for launch in records.of("launch") if launch["stage"] == "launch"}
    gated = [r for r in records.of("warmup") if r["stage"] == "launch" and r["start"] in started]
    again = [pair["again"] for pair in pairs]
    states: Json = {FIRST: [first] if restart else gated[-1:], WARM: pairs, CACHED: again}
    rows = []
    for state, tried in states.items():
        rows += [{"state": state, "error": r["error"]} for r in tried if r and r["error"]]
        if not (timed := [r for r in tried if r and r["ttft_s"] and not r["error"]]):
            continue
        block, counted = stats.Block([r["ttft_s"] for r in timed]), timed[0]["prompt_tokens"]
        row = {"state": state, "prompt_tokens": counted, **block.row(), "confirmed": "not reported"}
        if (hits := set(map(hit_cache, timed))) != {None}:
            row["confirmed"] = "yes" if hits == {state == CACHED} else "no"
        rate = counted / block.typical_s if counted and state != CACHED else None
        rows.append(row | {"prefill_tok_s": rate})
    return to_frame(rows)


def eviction(lab: Lab) -> Frame:
    """Ask a needle, then `load.evict_tokens` of other prompts, then the same needle."""
    tokens, evict_tokens = lab.profile.load.prefill_tokens, lab.profile.load.evict_tokens
    if not (tokens and evict_tokens):
        return to_frame([])

    def sequence(endpoint: Endpoint) -> Json:
        # All three must meet the same start of the server, so each attempt has its own needle.
        trial = needle.Trial(tokens, 0.0, 1000 + len(lab.run.records.of("needle")))
        first = needle.ask(lab, trial)
        for turn in range(-(-evict_tokens // tokens)):
            other = {"target_tokens": tokens, "evicts": first["id"], "repeat": turn}
            cold(lab, other, kind="evict")
        with traffic.watching(lab.endpoint) as seen:
            again = needle.ask(lab, trial, cache="evicted")
        path = "the CPU tier" if seen["cpu_tier_hit_tokens"] else SERVED_FROM[hit_cache(again)]
        found: Json = {"outcome": "done", "cached_tokens": again["cached_tokens"]}
        found.update(cold=first["outcome"], cold_s=first["seconds"])
        found.update(after=again["outcome"], after_s=again["seconds"])
        found["flaw"] = first.get("flaw") or again.get("flaw")
        found["served_from"] = path if first["start"] == again["start"] else "a restarted server"
        return found

    question = {"target_tokens": tokens, "evict_tokens": evict_tokens}
    shown = ("cold", "after", "cold_s", "after_s", "cached_tokens", "served_from", "flaw")
    return to_frame([lab.measure("eviction", question, sequence)], *question, *shown)


def isolation(lab: Lab) -> Frame:
    """Measure how long a short request waits behind a prompt of `load.isolation_tokens`."""
    tokens, repeats = lab.profile.load.isolation_tokens, range(lab.profile.load.prefill_repeats)
    records = [behind(lab, {"target_tokens": tokens, "repeat": n}) for n in repeats if tokens]
    return to_frame(records, "target_tokens", "alone_ttft_s", "ttft_s", "long_ttft_s", "error")


def conclude(prefills: Rows, evictions: Rows, isolations: Rows) -> Conclusion:
    """Sum up the results of `by_state`, `eviction` and `isolation`."""
    lines, warnings, waits = [], [], to_rows(isolations)
    if errors := [row["error"] for row in (*to_rows(prefills), *waits) if row.get("error")]:
        text = "Requests with no answer: {count}. The first: {error}"
        lines.append(say(text, count=len(errors), error=clip(errors[0], 300)))
    passed = not errors
    for row in (row for row in to_rows(prefills) if not row.get("error")):
        text = "Prefill of {tokens} tokens, {state}: {seconds:.2f} s."
        tokens, state = str(row["prompt_tokens"]), say(row["state"])
        lines.append(say(text, tokens=tokens, state=state, seconds=row["ttft_s"]))
        if row["confirmed"] == "no":
            warnings.append(say("cached_tokens contradicts the state '{state}'.", state=state))
    for row in to_rows(evictions):
        text = (
            "A needle asked again after {evicted} other tokens: {after} (cold: {cold}). "
            "Its prefix: {source}."
        )
        facts = {"after": row["after"], "cold": row["cold"], "source": say(row["served_from"])}
        lines.append(say(text, evicted=tokens_label(row["evict_tokens"]), **facts))
        passed &= row["after"] == "pass" or row["cold"] == row["after"] == "wrong"
        if row.get("flaw"):
            lines.append(say("One of its answers had {flaw}.", flaw=say(row["flaw"])))
            passed = False
        if row["served_from"] == SERVED_FROM[True]:
            warnings.append(say("The prefix was not evicted. Raise load.evict_tokens."))
    if held := [row for row in waits if row["ttft_s"]]:
        text = (
            "A short request waits {behind:.2f} s behind a prefill of {length} tokens, "
            "and {alone:.2f} s alone."
        )
        waited, alone = (median(row[name] for row in held) for name in ("ttft_s", "alone_ttft_s"))
        length = tokens_label(held[0]["target_tokens"])
        lines.append(say(text, length=length, behind=waited, alone=alone))
    elif waits:
        text = "No short request overlapped the long prefill. Raise load.isolation_tokens."
        warnings.append(say(text))
    return Conclusion(lines, warnings, passed)


def durations(records: list[Any]) -> Iterator[Duration]:
    for r in records:
        if r["kind"] in ("prefill", "prefill_pair", "isolation") and stats.usable([r]):
            where = "behind" if r["kind"] == "isolation" else "at"
            what = f"{needle.place_of(r)}: TTFT s {where} {tokens_label(r['target_tokens'])}"
            start = None if r["kind"] == "prefill_pair" else r.get("start")
            yield Duration(what, r["ttft_s"], start)
