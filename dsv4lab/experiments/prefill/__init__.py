"""Time to the first token: cold, cached, after an eviction, and behind a long prompt."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any, cast

from dsv4lab.base.files import Json
from dsv4lab.client import form, prompts, stream, traffic
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import CACHED_SHARE, Reply, hit_cache, server_fault
from dsv4lab.conclusion import Conclusion, Sentence, clip, say, tokens_label
from dsv4lab.experiments import Duration, needle, stats
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Hook, Lab
from dsv4lab.profile import Profile
from dsv4lab.runs.records import UNANSWERED, Timing
from dsv4lab.verdicts import PASSED, Check

FIRST, WARM, CACHED = "first after a start", "warm and cold", "cached"
SERVED_FROM = {None: "not reported", False: "recomputed", True: "still in the GPU cache"}
RESTARTED = "a restarted server"
WRONG_KEY = say("a wrong key, or none")
WEAK_TRIES = 3  # needles that a weak model gets, to find one before the eviction
RUN_IT_ALL = say("Not every planned request was asked and judged. Run the whole stage.")
REFUSED = say("The server refused requests, or read only a part of them. Mend that, and ask again.")


def fresh_prompt(lab: Lab, tokens: int, max_tokens: int = 1) -> str:
    """A prompt that differs from every earlier one in its first tokens."""
    lab = lab.at({"needle": {"max_tokens": max_tokens, "task": "single"}})
    heading = prompts.WORDS["headings"][NeedleSettings.of(lab.profile).language]
    serial = 10**5 + secrets.randbelow(9 * 10**5)
    return needle.prompt(lab, needle.Trial(tokens, 0), heading=heading.format(serial))


def _inspected(lab: Lab, reply: Reply, prompt: str, tokens: int) -> Reply:
    """A whole answer to a fresh prompt, with any flaw. Where no miss is allowed, a miss is one."""
    settings = NeedleSettings.of(lab.profile)
    if settings.style == "completion":  # it may go on with the prompt
        reply = reply.inspected(prompt, "weak", copies=True)
    else:
        reply = reply.inspected(prompt, lab.strength)
    if reply.flaw or lab.strength == "weak" or settings.pass_mark < 1:
        return reply
    task = needle.task_of(lab.at({"needle.task": "single"}), needle.Trial(tokens, 0))
    is_miss = needle.judge(reply, task.keys) == "wrong"
    return replace(reply, flaw=form.Flaw(WRONG_KEY, 0)) if is_miss else reply


def _timed(lab: Lab, endpoint: Endpoint, prompt: str, tokens: int, max_tokens: int) -> Json:
    (reply,) = stream.ask(
        endpoint, [prompt], NeedleSettings.of(lab.profile).style, max_tokens=max_tokens
    )
    reply = reply.unless_truncated(needle.fitting(lab, tokens, max_tokens))
    rate = reply.prompt_tokens / reply.ttft_s if reply.ttft_s and reply.prompt_tokens else None
    judged = _inspected(lab, reply, prompt, tokens) if max_tokens > 1 else reply
    return judged.record() | {"ttft_s": reply.ttft_s, "prefill_tok_s": rate}


def cold(lab: Lab, question: Json, prepare: Hook = None, kind: str = "prefill") -> Timing:
    """Time a new prompt of `question["target_tokens"]` tokens. A pair asks it a second time.

    One token cannot show that a server is garbled, so the second time gets a whole answer.
    """
    tokens = question["target_tokens"]
    is_pair = kind == "prefill_pair"
    answer_tokens = NeedleSettings.of(lab.profile).max_tokens if is_pair else 1

    def request(endpoint: Endpoint) -> Json:
        prompt = fresh_prompt(lab, tokens, answer_tokens)
        first = _timed(lab, endpoint, prompt, tokens, 1)
        if is_pair and first["error"]:
            first["again"] = None
        elif is_pair:
            first["again"] = _timed(lab, endpoint, prompt, tokens, answer_tokens)
        return first

    def was_cold(record: Timing) -> bool:
        return not (is_pair and hit_cache(record))

    return cast(Timing, lab.measure(kind, question, request, prepare=prepare, valid=was_cold))


def warm_up(lab: Lab, tokens: int) -> Timing:
    """Warm this start of the server. Its first prompt of a size pays for compiling kernels."""
    while True:
        question = {"target_tokens": tokens, "warms": lab.endpoint.start}
        record: Timing = lab.stored("warmup", question) or cold(lab, question, kind="warmup")
        if record["warms"] == lab.endpoint.start:  # or it was replaced meanwhile
            return record


def behind(lab: Lab, question: Json, prepare: Hook = None, answer_tokens: int = 1) -> Timing:
    """Time a short request that is sent just after one of `question["target_tokens"]` tokens.

    With more `answer_tokens` than one, the form of the long request's answer is judged.
    """
    tokens, style = question["target_tokens"], NeedleSettings.of(lab.profile).style

    def request(endpoint: Endpoint) -> Json:
        first, second = (f"{secrets.randbelow(10**6)}. Name a colour." for _ in range(2))
        long = fresh_prompt(lab, tokens, answer_tokens)
        gap_s = 0.1 + tokens * 4e-6  # until the long one has been tokenized
        (alone,) = stream.ask(endpoint, [first], style, max_tokens=1)
        payloads = [stream.encode(endpoint, long, style, max_tokens=answer_tokens)]
        payloads.append(stream.encode(endpoint, second, style, max_tokens=1))
        ahead, waiting = stream.send(endpoint, payloads, style, gap_s)
        ahead = ahead.unless_truncated(needle.fitting(lab, tokens, answer_tokens))
        flaw = _inspected(lab, ahead, long, tokens).flaw if answer_tokens > 1 else None
        reply = next((each for each in (alone, waiting, ahead) if each.failure), waiting)
        overlapped = waiting.sent < ahead.sent + (ahead.ttft_s or 0)
        return reply.record() | {
            "ttft_s": waiting.ttft_s if overlapped and not reply.failure else None,
            "alone_ttft_s": alone.ttft_s,
            "long_ttft_s": ahead.ttft_s,
            "prompt_tokens": ahead.prompt_tokens,
            "cached_tokens": ahead.cached_tokens,
            "seconds": ahead.seconds,
            **({"flaw": flaw.kind} if flaw else {}),
        }

    return cast(Timing, lab.measure("isolation", question, request, prepare=prepare))


def by_state(lab: Lab) -> Frame:
    """Time a prefill in three states: first after a start, warm and cold, and cached.

    The first is the launch's warm-up, unless `load.restart_for_prefill` is set.
    """
    settings, records = LoadSettings.of(lab.profile), lab.run.records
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
        rows += _state_rows(state, tried)
    return to_frame(rows)


def _failure(record: Any) -> Json:
    """The columns of a request that got no timing. `lost` says that the server is at fault."""
    return {"error": record["error"], "lost": server_fault(record)} if record["error"] else {}


def _state_rows(state: str, tried: list[Any]) -> list[Json]:
    """A row for each request that failed, and one that sums up the others."""
    head = {"state": state, "asked": len(tried)}
    rows = [head | _failure(r) for r in tried if r and r["error"]]
    timed = [r for r in tried if r and r["ttft_s"] and not r["error"]]
    if not timed:
        return rows
    block, counted = stats.Block([r["ttft_s"] for r in timed]), timed[0]["prompt_tokens"]
    row = head | {"prompt_tokens": counted, **block.row(), "confirmed": "not reported"}
    if hits := set(map(hit_cache, timed)) - {None}:
        row["confirmed"] = "yes" if hits == {state == CACHED} else "no"
    row["prefill_tok_s"] = counted / block.typical_s if counted and state != CACHED else None
    if flaws := [r["flaw"] for r in timed if r.get("flaw")]:
        row["flaw"] = flaws[0]
    return [*rows, row]


def _served_from(again: Any, seen: Json) -> str:
    """Where a needle's prefix came from, going by its usage or else by /metrics."""
    if seen["cpu_tier_hit_tokens"]:
        return "the CPU tier"
    hit = hit_cache(again)
    if hit is None and seen["prefix_hit_rate"] is not None:
        hit = seen["prefix_hit_rate"] > CACHED_SHARE
    return SERVED_FROM[hit]


def eviction(lab: Lab) -> Frame:
    """Ask a needle, then `load.evict_tokens` of other prompts, then the same needle."""
    tokens, evict_tokens = (
        LoadSettings.of(lab.profile).prefill_tokens,
        LoadSettings.of(lab.profile).evict_tokens,
    )
    if not (tokens and evict_tokens):
        return to_frame([])

    def sequence(endpoint: Endpoint) -> Json:
        for _ in range(WEAK_TRIES if lab.strength == "weak" else 1):
            # All must meet the same start of the server, so each attempt has its own needle.
            trial = needle.Trial(tokens, 0.0, 1000 + len(lab.run.records.of("needle")))
            first = needle.ask(lab, trial)
            if first["outcome"] != "wrong" or first.get("flaw"):
                break
        asked: list[Any] = [first]
        for turn in range(-(-evict_tokens // tokens)):
            other = {"target_tokens": tokens, "evicts": first["id"], "repeat": turn}
            asked.append(cold(lab, other, kind="evict"))
        with traffic.watching(lab.endpoint) as seen:
            again = needle.ask(lab, trial, cache="evicted")
        asked.append(again)
        found: Json = {"outcome": "done", "cached_tokens": again["cached_tokens"]}
        found.update(cold=first["outcome"], cold_s=first["seconds"])
        found.update(after=again["outcome"], after_s=again["seconds"])
        found["flaw"] = first.get("flaw") or again.get("flaw")
        same_start = first["start"] == again["start"]
        found["served_from"] = _served_from(again, seen) if same_start else RESTARTED
        errors = [r["error"] for r in asked if r["error"]]
        found.update(asked=len(asked), unanswered=len(errors), lost=sum(map(server_fault, asked)))
        return found | {"error": errors[0] if errors else None}

    def is_settled(record: Json) -> bool:
        return record["served_from"] != RESTARTED and not record.get("unanswered")

    question = {"target_tokens": tokens, "evict_tokens": evict_tokens}
    record = lab.measure("eviction", question, sequence, valid=is_settled)
    shown = ["cold", "after", "cold_s", "after_s", "cached_tokens", "served_from", "flaw"]
    if record.get("unanswered"):
        shown += ["asked", "unanswered", "lost", "error"]
    return to_frame([record], *question, *shown)


def isolation(lab: Lab) -> Frame:
    """Measure how long a short request waits behind a prompt of `load.isolation_tokens`."""
    tokens, rows = LoadSettings.of(lab.profile).isolation_tokens, []
    for repeat in range(LoadSettings.of(lab.profile).prefill_repeats if tokens else 0):
        question = {"target_tokens": tokens, "repeat": repeat}
        record: Any = behind(lab, question, answer_tokens=NeedleSettings.of(lab.profile).max_tokens)
        shown = ("target_tokens", "alone_ttft_s", "ttft_s", "long_ttft_s", "error")
        row = {name: record[name] for name in shown} | {"cache_hit": hit_cache(record)}
        rows.append(row | _failure(record) | ({"flaw": record["flaw"]} if "flaw" in record else {}))
    return to_frame(rows)


def _unanswered(name: Sentence, count: int, total: int, error: str) -> Sentence:
    return say(
        "For {what}, {count} of {total} requests got no usable answer. The first: {error}",
        what=name,
        count=count,
        total=total,
        error=clip(error, 300),
    )


def _troubles(name: Sentence, rows: list[Json], asked: int) -> tuple[list[Sentence], bool]:
    """Sentences on the failed requests and garbled answers, and whether they show a fault."""
    errors = [row["error"] for row in rows if row.get("error")]
    lines = [_unanswered(name, len(errors), asked, errors[0])] if errors else []
    flaws = [row["flaw"] for row in rows if row.get("flaw")]
    if flaws:
        lines.append(say("For {what}, an answer had {flaw}.", what=name, flaw=say(flaws[0])))
    return lines, bool(flaws) or any(row.get("lost") for row in rows)


def _conclude_state(state: str, rows: list[Json]) -> Conclusion:
    name = say("the prefill ({state})", state=say(state))
    asked = rows[0]["asked"]
    lines, fault = _troubles(name, rows, asked)
    timed = next((row for row in rows if not row.get("error")), None)
    missing = REFUSED if any(row.get("error") for row in rows) else ""
    if timed and state == CACHED and timed["confirmed"] != "yes" and not (fault or missing):
        why = say("The server does not report a cache hit for each repeated prompt.")
        return Conclusion([], checks=[Check.not_offered(name, why)])
    if timed and state != CACHED and timed["confirmed"] == "no":
        missing = say("The prefix cache served a part of the prompt. Raise load.prefill_tokens.")
    elif timed:
        tokens = str(timed["prompt_tokens"])
        lines.append(
            say(
                "Prefill of {tokens} tokens, {state}: {seconds:.2f} s.",
                tokens=tokens,
                state=say(state),
                seconds=timed["ttft_s"],
            )
        )
    judged = timed["runs"] if timed else 0
    return Conclusion(lines, checks=[Check(name, asked, judged, fault, missing)])


def _why_no_eviction(row: Json) -> str:
    """Why this row does not show whether an evicted prefix comes back intact."""
    if row.get("unanswered") or row["after"] in UNANSWERED:
        return REFUSED
    if row["served_from"] == RESTARTED:
        return say("The server was restarted on the way. Run the stage again.")
    if row["served_from"] == SERVED_FROM[True]:
        return say("The prefix was not evicted. Raise load.evict_tokens.")
    if row["served_from"] == SERVED_FROM[None]:
        return say("The server reports no cache hits. Set enable-prompt-tokens-details.")
    if row["after"] != "pass" and (row["cold"], row["after"]) != ("pass", "wrong"):
        return say("The needle was missed when cold, or cut off. Change load.prefill_tokens.")
    return ""


def _conclude_eviction(row: Json) -> Conclusion:
    name = say("recall after eviction")
    facts = {"after": row["after"], "cold": row["cold"], "source": say(row["served_from"])}
    lines = [
        say(
            "A needle asked again after {evicted} other tokens: {after} (cold: {cold}). Its "
            "prefix: {source}.",
            evicted=tokens_label(row["evict_tokens"]),
            **facts,
        )
    ]
    if row.get("unanswered"):
        lines.append(_unanswered(name, row["unanswered"], row["asked"], row["error"]))
    if row.get("flaw"):
        lines.append(say("One of its answers had {flaw}.", flaw=say(row["flaw"])))
    forgot = (row["cold"], row["after"]) == ("pass", "wrong")
    fault = bool(forgot or row.get("flaw") or row.get("lost"))
    missing = _why_no_eviction(row)
    return Conclusion(lines, checks=[Check(name, 1, 0 if missing else 1, fault, missing)])


def _conclude_isolation(rows: list[Json], planned: int) -> Conclusion:
    name = say("a short request behind a long one")
    lines, fault = _troubles(name, rows, len(rows))
    held = [row for row in rows if row["ttft_s"] and not row.get("cache_hit")]
    if held:
        waited, alone = (median(row[key] for row in held) for key in ("ttft_s", "alone_ttft_s"))
        length = tokens_label(held[0]["target_tokens"])
        lines.append(
            say(
                "A short request waits {behind:.2f} s behind a prefill of {length} tokens, "
                "and {alone:.2f} s alone.",
                length=length,
                behind=waited,
                alone=alone,
            )
        )
    missing = ""
    if any(row.get("error") for row in rows):
        missing = REFUSED
    elif len(held) < len(rows):
        missing = say(
            "Only {count} of {total} short requests arrived during a cold prefill. Raise "
            "load.isolation_tokens.",
            count=len(held),
            total=len(rows),
        )
    return Conclusion(lines, checks=[Check(name, planned, len(held), fault, missing)])


def conclude(
    prefills: Rows, evictions: Rows, isolations: Rows, profile: Profile | None = None
) -> Conclusion:
    """Sum up `by_state`, `eviction` and `isolation`. What `profile` plans must be among them."""
    found = Conclusion([])
    states = stats.grouped(to_rows(prefills), "state")
    evicted, waits = to_rows(evictions), to_rows(isolations)
    for (state,), rows in states.items():
        found += _conclude_state(state, rows)
    for row in evicted:
        found += _conclude_eviction(row)
    if waits:
        found += _conclude_isolation(
            waits, LoadSettings.of(profile).prefill_repeats if profile else len(waits)
        )
    if not profile:
        return found
    settings = LoadSettings.of(profile)
    timed = {(WARM,), (CACHED,)} <= states.keys() or found.verdict != PASSED
    if settings.prefill_tokens and not (states and timed):
        found.checks.append(Check.not_made(say("the prefill"), RUN_IT_ALL))
    if settings.evict_tokens and not evicted:
        why = RUN_IT_ALL if settings.prefill_tokens else say("It needs load.prefill_tokens.")
        found.checks.append(Check.not_made(say("recall after eviction"), why))
    if settings.isolation_tokens and not waits:
        found.checks.append(Check.not_made(say("a short request behind a long one"), RUN_IT_ALL))
    return found


def durations(records: list[Any]) -> Iterator[Duration]:
    for r in records:
        if r["kind"] in ("prefill", "prefill_pair", "isolation") and stats.usable([r]):
            where = "behind" if r["kind"] == "isolation" else "at"
            what = f"{needle.place_of(r)}: TTFT s {where} {tokens_label(r['target_tokens'])}"
            yield Duration(what, r["ttft_s"], r.get("start"))
