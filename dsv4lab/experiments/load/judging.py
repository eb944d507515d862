"""Whether a level of load is sound: it was answered, its replies are in form, and its load held.

A level of 8 streams with 16 requests has three checks:

    answers at 8 streams                  a request that the server lost is a fault
    the form of the replies at 8 streams  a garbled reply is a fault
    the load at 8 streams                 not judged unless 8 requests were really open at once

Two kinds of flaw get the benefit of the doubt:

- With `ignore_eos`, even a healthy server writes nonsense after a reply's natural end. Such a reply
  is "doubtful". A level fails on those only if it has far more of them than the other levels.
- A healthy model that samples now and then writes a broken character or a short loop. The records
  call that sampling noise "slips". A level fails on it only if it is too frequent to be chance.
"""

from operator import itemgetter
from typing import Literal

from dsv4lab.client import form
from dsv4lab.client.traffic import FlawedReply
from dsv4lab.conclusion import Sentence, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.load.records import FormCounts, Level
from dsv4lab.verdicts import Check

# The form of the replies
SAMPLING_NOISE = (*form.SLIPS, form.DEBRIS, form.EMPTY)  # empty: it sampled its end token first
NOISE_RATES = {"weak": form.SLIP_RATE, "strong": form.SLIP_RATE / 10}  # of a healthy model
NOISE_P_VALUE = 0.005  # below this, so much noise is no chance
DOUBTFUL_P_VALUE = 0.03  # below this, a level has more doubtful replies than the others
LEAST_DOUBTFUL_GAP = 0.25  # between its share of sound replies and theirs
FLAWS_KEPT = 5

# The load
SUSTAINED_S = 1.0  # a shorter level shows only the client's start-up
BUSY_CPU_SHARE = 0.85
LAG_MS = 20  # the client is late if it lags by more than this,
LAG_SHARE = 0.1  # and by more than this share of the TTFT
REACHED_SHARE = 0.9  # of the streams, which must have been open at once
INSTANT_MS = 100


def checks(level: Level) -> list[Check]:
    """The checks of one level, of streams or at a rate. It is sound if they pass."""
    return [answers_check(level), form_check([level]), load_check(level)]


def label(level: Level) -> Sentence:
    if level.get("request_rate"):
        return say("{rate:g} requests a second", rate=level["request_rate"])
    if level["max_concurrency"] == 1:
        return say("1 stream")
    return say("{streams} streams", streams=level["max_concurrency"])


def not_measured(level: Level) -> Check:
    """The check of a level that the profile plans, and that has no record."""
    why = say("Not every planned request was asked and judged. Run the whole stage.")
    return Check.not_made(say("the load at {level}", level=label(level)), why)


# Answers


def answers_check(level: Level) -> Check:
    missing = ""
    if level["failed"] > level["lost"]:
        missing = say("The server refused requests. Mend the cause, and run the stage again.")
    return Check.on(
        say("answers at {level}", level=label(level)),
        [level],
        planned=level["num_prompts"],
        judged=level["completed"] + level["lost"],
        fault=level["lost"] > 0,
        missing=missing,
    )


# The form of the replies. `repeats` are the levels of one number of streams.


def count_flaws(
    flawed: list[FlawedReply], completed: int, strength: form.Model, sampled: bool
) -> FormCounts:
    sure_kinds = [reply["flaw"] for reply in flawed if not reply["late"]]
    num_sure = len(sure_kinds)
    num_doubtful = len(flawed) - num_sure
    return FormCounts(
        bad=num_sure,
        doubtful=num_doubtful,
        sure=num_sure,
        slips=sum(kind in SAMPLING_NOISE for kind in sure_kinds) if sampled else 0,
        bad_share=num_sure / completed if completed else None,
        doubtful_share=num_doubtful / completed if completed else None,
        strength=strength,
        flaws=sorted(flawed, key=itemgetter("late"))[:FLAWS_KEPT],
    )


def form_check(repeats: list[Level], others: list[list[Level]] | None = None) -> Check:
    """Judge the replies of one level's repeats. `others` are the repeats of the other levels."""
    name = say("the form of the replies at {level}", level=label(repeats[0]))
    if all(level.get("no_prose") for level in repeats):
        return Check.not_offered(name, say("The miniature and the canary write no prose."))
    judged = len(in_form(repeats))
    missing = ""
    if doubtful := num_doubtful(repeats):
        judged -= doubtful
        missing = say(
            "Some replies have a flaw that ignore_eos may have caused. Turn ignore_eos off, and "
            "measure again."
        )
    elif not _flaws_are_rare(repeats):
        judged -= total(repeats, "sure")
        missing = say("Too few replies tell a rare slip from a fault. Send more requests.")
    return Check.on(
        name,
        repeats,
        planned=total(repeats, "num_prompts"),
        judged=judged,
        fault=is_broken(repeats) or _stands_out(repeats, others or []),
        missing=missing,
    )


def total(
    levels: list[Level],
    count: Literal["num_prompts", "completed", "bad", "doubtful", "sure", "slips"],
) -> int:
    return sum(level.get(count) or 0 for level in levels)


def num_flawed(levels: list[Level]) -> int:
    return total(levels, "bad") + total(levels, "doubtful")


def num_doubtful(levels: list[Level]) -> int:
    return num_flawed(levels) - total(levels, "sure")


def in_form(levels: list[Level]) -> list[bool]:
    """For each inspected reply of these levels, whether it had no flaw at all."""
    inspected = [level for level in levels if level.get("bad") is not None]
    flawed = num_flawed(levels)
    return [False] * flawed + [True] * (total(inspected, "completed") - flawed)


def is_broken(repeats: list[Level]) -> bool:
    """Whether there are flaws that neither ignore_eos nor sampling noise explains."""
    num_sure = total(repeats, "sure")
    if num_sure > total(repeats, "slips"):
        return True
    noise_rate = NOISE_RATES[_strength(repeats)]
    return stats.chance(num_sure, len(in_form(repeats)), noise_rate) < NOISE_P_VALUE


def _strength(repeats: list[Level]) -> form.Model:
    return repeats[0].get("strength") or "weak"


def _flaws_are_rare(repeats: list[Level]) -> bool:
    """Whether there are enough sound replies to show that the flaws are only sampling noise."""
    highest_share = 0.5 if _strength(repeats) == "weak" else form.SLIP_RATE
    return total(repeats, "sure") <= highest_share * len(in_form(repeats))


def _stands_out(repeats: list[Level], others: list[list[Level]]) -> bool:
    """Whether other levels, with replies as long, have far fewer flaws than this doubtful one."""
    ours = in_form(repeats)
    if not ours or not num_doubtful(repeats):
        return False
    our_share = sum(ours) / len(ours)
    better: list[bool] = []
    for other in others:
        theirs = in_form(other)
        is_as_long = other[0].get("output_tokens") == repeats[0].get("output_tokens")
        if is_as_long and sum(theirs) > our_share * len(theirs):
            better += theirs
    if not better or sum(better) / len(better) - our_share < LEAST_DOUBTFUL_GAP:
        return False
    return stats.fisher(better, ours) <= DOUBTFUL_P_VALUE


# The load


def load_check(level: Level) -> Check:
    """Whether the server really got the load that the level's figures are named after."""
    missing = _why_the_load_did_not_hold(level)
    name = say("the load at {level}", level=label(level))
    return Check.on(name, [level], judged=0 if missing else 1, missing=missing)


def _why_the_load_did_not_hold(level: Level) -> str:
    streams = level.get("max_concurrency") or 0
    if not level["completed"]:
        return say("No request was answered.")
    if level["num_prompts"] < streams:
        return say(
            "Only {count} requests were sent. Send at least one for each stream.",
            count=level["num_prompts"],
        )
    if not _were_open_at_once(level, streams) and not level["failed"]:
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


def _were_open_at_once(level: Level, streams: int) -> bool:
    """An instant reply may end while other streams still connect, so then half are enough."""
    is_instant = (level["median_e2el_ms"] or 0) <= INSTANT_MS
    least_share = 0.5 if is_instant else REACHED_SHARE
    return level["peak_streams"] >= least_share * streams


def _client_was_behind(level: Level) -> bool:
    if level["duration"] < SUSTAINED_S:
        return False
    allowed_lag_ms = max(LAG_MS, LAG_SHARE * (level["median_ttft_ms"] or 0))
    return level["client_cpu_share"] > BUSY_CPU_SHARE or level["client_lag_ms"] > allowed_lag_ms


def may_be_reused(level: Level) -> bool:
    """False for a level that was spoilt by something that may be over, such as a busy client."""
    return not (level.get("turned_away") or level.get("adapted") or _client_was_behind(level))
