"""Whether a level of load is sound: it was answered, its replies are in form, and its load held.

A level of 8 streams with 16 requests has three checks:

    answers at 8 streams                  a request that the server lost is a fault
    the form of the replies at 8 streams  a garbled reply is a fault
    the load at 8 streams                 not judged unless 8 requests were really open at once
"""

from collections.abc import Iterator
from operator import itemgetter

from dsv4lab.base.files import Json
from dsv4lab.client import form, latency
from dsv4lab.conclusion import Sentence, bytes_label, clip, say
from dsv4lab.experiments import stats
from dsv4lab.verdicts import Check

BUSY_CPU_SHARE = 0.85
LAG_MS, LAG_SHARE = 20, 0.1  # the client is late if it lags by both: ms, and a share of the TTFT
SUSTAINED_S = 1.0  # a shorter level shows only the client's start-up
REACHED_SHARE = 0.9  # of the streams, which must have been open at once
INSTANT_MS = 100
THIN_HEADROOM_BYTES = 1e9
SLIP_RATES = {"weak": form.SLIP_RATE, "strong": form.SLIP_RATE / 10}
UNLIKELY = 0.005  # that a healthy model slips so often
CHANCE = 0.03  # that a level has more doubtful replies than another for no reason


def label(level: Json) -> Sentence:
    if level.get("request_rate"):
        return say("{rate:g} requests a second", rate=level["request_rate"])
    if level["max_concurrency"] == 1:
        return say("1 stream")
    return say("{streams} streams", streams=level["max_concurrency"])


def checks(level: Json) -> list[Check]:
    """The checks of one level, of streams or at a rate. It is sound if they pass."""
    return [answers_check(level), form_check([level]), load_check(level)]


def not_measured(level: Json) -> Check:
    """The check of a level that the profile plans, and that has no record."""
    why = say("Not every planned request was asked and judged. Run the whole stage.")
    return Check.not_made(say("the load at {level}", level=label(level)), why)


# Answers


def answers_check(level: Json) -> Check:
    lost = level["lost"]
    missing = ""
    if level["failed"] > lost:
        missing = say("The server refused requests. Mend the cause, and run the stage again.")
    return Check.on(
        say("answers at {level}", level=label(level)),
        [level],
        planned=level["num_prompts"],
        judged=level["completed"] + lost,
        fault=lost > 0,
        missing=missing,
    )


def unanswered(level: Json) -> Sentence:
    error = clip("".join(level["errors"][:1]), 300)
    counts = {"count": level["failed"], "total": level["num_prompts"]}
    return say(
        "At {level}, {count} of {total} requests got no answer. The first: {error}",
        level=label(level),
        error=error,
        **counts,
    )


# The form of the replies


def count_flaws(flaws: list[Json], completed: int, strength: form.Model, sampled: bool) -> Json:
    """A level's keys for its flaws. A doubtful one is one that ignore_eos may have caused."""
    sure = [flaw["flaw"] for flaw in flaws if not flaw["late"]]
    doubtful = len(flaws) - len(sure)
    slips = (*form.SLIPS, form.DEBRIS, form.EMPTY)  # the last if it samples its end token first
    return {
        "bad": len(sure),
        "doubtful": doubtful,
        "sure": len(sure),  # older levels also count some doubtful replies as bad
        "slips": sum(kind in slips for kind in sure) if sampled else 0,
        "bad_share": len(sure) / completed if completed else None,
        "doubtful_share": doubtful / completed if completed else None,
        "strength": strength,
        "flaws": sorted(flaws, key=itemgetter("late"))[:5],
    }


def _total(levels: list[Json], name: str) -> int:
    return sum(level.get(name) or 0 for level in levels)


def _inspected(levels: list[Json]) -> list[Json]:
    return [level for level in levels if level.get("bad") is not None]


def num_flawed(levels: list[Json]) -> int:
    return _total(levels, "bad") + _total(levels, "doubtful")


def in_form(levels: list[Json]) -> list[bool]:
    """For each inspected reply of these levels, whether it had no flaw at all."""
    flawed = num_flawed(levels)
    return [False] * flawed + [True] * (_total(_inspected(levels), "completed") - flawed)


def _strength(levels: list[Json]) -> str:
    return levels[0].get("strength") or "weak"


def is_broken(levels: list[Json]) -> bool:
    """Whether the bad replies are more than ignore_eos, or rare slips in sampling, explain."""
    sure = _total(levels, "sure")
    if sure > _total(levels, "slips"):
        return True
    return stats.chance(sure, len(in_form(levels)), SLIP_RATES[_strength(levels)]) < UNLIKELY


def _slips_are_rare(levels: list[Json]) -> bool:
    """Whether enough sound replies stand beside the slips to show that they are only slips."""
    slips, replies = _total(levels, "sure"), len(in_form(levels))
    if _strength(levels) == "weak":
        return 2 * slips <= replies
    return slips <= form.SLIP_RATE * replies


def stands_out(levels: list[Json], others: list[list[Json]]) -> bool:
    """Whether ignore_eos cannot explain these flaws, since other levels have far fewer."""
    ours, length = in_form(levels), levels[0].get("output_tokens")
    if not ours or num_flawed(levels) == _total(levels, "sure"):
        return False
    share = sum(ours) / len(ours)
    better: list[bool] = []
    for group in others:
        theirs = in_form(group)
        if group[0].get("output_tokens") == length and sum(theirs) > share * len(theirs):
            better += theirs
    if not better or sum(better) / len(better) - share < 0.25:
        return False
    return stats.fisher(better, ours) <= CHANCE


def form_check(levels: list[Json], others: list[list[Json]] | None = None) -> Check:
    """Judge the replies of one level's repeats. `others` are the other levels of a sweep."""
    name = say("the form of the replies at {level}", level=label(levels[0]))
    if all(level.get("no_prose") for level in levels):
        return Check.not_offered(name, say("The miniature and the canary write no prose."))
    sure = _total(levels, "sure")
    judged, missing = len(in_form(levels)), ""
    if doubtful := num_flawed(levels) - sure:
        judged -= doubtful
        missing = say(
            "Some replies have a flaw that ignore_eos may have caused. Turn ignore_eos off, and "
            "measure again."
        )
    elif not _slips_are_rare(levels):
        judged -= sure
        missing = say("Too few replies tell a rare slip from a fault. Send more requests.")
    fault = is_broken(levels) or stands_out(levels, others or [])
    planned = _total(levels, "num_prompts")
    return Check.on(name, levels, planned=planned, judged=judged, fault=fault, missing=missing)


def garbled(levels: list[Json]) -> Sentence:
    """How many replies of one level's repeats have a flaw, with the first."""
    first = next(flaw for level in levels for flaw in level.get("flaws") or ())
    counts = {"count": num_flawed(levels), "total": _total(levels, "num_prompts")}
    flaw, quoted = say(first["flaw"]), repr(first["text"])
    return say(
        "At {level}, {count} of {total} replies are garbled. One has {flaw}: {text}",
        level=label(levels[0]),
        flaw=flaw,
        text=quoted,
        **counts,
    )


# The load


def _client_was_behind(level: Json) -> bool:
    if level["duration"] < SUSTAINED_S:
        return False
    allowed_ms = max(LAG_MS, LAG_SHARE * (level["median_ttft_ms"] or 0))
    return bool(level["client_cpu_share"] > BUSY_CPU_SHARE or level["client_lag_ms"] > allowed_ms)


def _reached(level: Json, streams: int) -> bool:
    """Whether the streams were open at once. An instant reply may end while others connect."""
    share = REACHED_SHARE if level["median_e2el_ms"] > INSTANT_MS else 0.5
    return bool(level["peak_streams"] >= share * streams)


def _why_it_did_not_hold(level: Json) -> str:
    streams = level.get("max_concurrency") or 0
    if not level["completed"]:
        return say("No request was answered.")
    if level["num_prompts"] < streams:
        return say(
            "Only {count} requests were sent. Send at least one for each stream.",
            count=level["num_prompts"],
        )
    if not _reached(level, streams) and not level["failed"]:
        return say(
            "At most {count} requests were open at once. Ask for longer or more replies.",
            count=level["peak_streams"],
        )
    if _client_was_behind(level):
        return say(
            "The client could not keep up: it used {share:.0%} of a core and ran {lag:.0f} ms "
            "late. Lower the load, or give the client a free core.",
            share=level["client_cpu_share"],
            lag=level["client_lag_ms"],
        )
    if level["cached_requests"]:
        return say(
            "The prefix cache served a part of {count} prompts. Raise prompt_words.",
            count=level["cached_requests"],
        )
    return ""


def load_check(level: Json) -> Check:
    """Whether the server really got the load that the level's figures are named after."""
    missing = _why_it_did_not_hold(level)
    name = say("the load at {level}", level=label(level))
    return Check.on(name, [level], judged=0 if missing else 1, missing=missing)


def may_be_reused(level: Json) -> bool:
    """False if what spoilt it may be over: a refusal, a busy client, or learning the dialect."""
    return not (level.get("turned_away") or level.get("adapted") or _client_was_behind(level))


def caveats(level: Json) -> Iterator[Sentence]:
    """What explains the figures of a level. What puts them in doubt is in its checks."""
    wanted = min(level.get("max_concurrency", 0), level["num_prompts"])
    if 0 < 2 * (decoding := level["peak_decoding"]) <= wanted:
        yield say("At most {count} decoded at once; the rest were waiting.", count=decoding)
    tpot_ms = level["median_tpot_ms"]
    if tpot_ms is not None and tpot_ms < latency.BUFFERED_TPOT_MS:
        yield say(
            "Replies arrived whole, as behind a buffering proxy. So TTFT includes the decoding, "
            "and a target for TPOT is held against the whole time."
        )
    if level["without_usage"]:
        yield say("The server gave no usage, so chunks were counted as tokens.")
    if level.get("asked_again"):
        yield say(
            "Requests that waited for a busy server, which their times include: {count}.",
            count=level["asked_again"],
        )
    if level["total_output_tokens"] < 0.9 * level["completed"] * level["output_tokens"]:
        mean = level["total_output_tokens"] / level["completed"]
        yield say(
            "The average reply ended after {mean:.0f} of {limit} tokens.",
            mean=mean,
            limit=level["output_tokens"],
        )
    if level["preemptions"]:
        yield say("Requests were preempted for lack of KV cache.")
    headroom_bytes = (level["gpu_total_bytes"] or 1e18) - (level["gpu_used_bytes"] or 0)
    if headroom_bytes < THIN_HEADROOM_BYTES:
        yield say(
            "GPU headroom fell to {size}. A first long request may fail.",
            size=bytes_label(headroom_bytes),
        )
