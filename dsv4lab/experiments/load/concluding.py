"""What the levels show, in sentences. Their checks are in judging.py."""

from collections.abc import Iterator
from operator import itemgetter

from dsv4lab.client import form, latency
from dsv4lab.conclusion import Conclusion, Sentence, bytes_label, clip, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.load import judging
from dsv4lab.experiments.load.records import Level
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.frames import Rows, to_rows
from dsv4lab.profile import Profile
from dsv4lab.verdicts import PASSED, decide

THIN_HEADROOM_BYTES = 1e9


def conclude(levels: Rows, profile: Profile | None = None) -> Conclusion:
    """Sum up the levels. Given the profile, each level that it plans must be among them.

    Only a sound level with no flawed reply can be named as the fastest.
    """
    records: list[Level] = to_rows(levels)
    groups = by_streams(records)
    details = Conclusion([])
    sound: list[Level] = []
    for streams, repeats in groups.items():
        checks = [judging.answers_check(level) for level in repeats]
        checks.append(judging.form_check(repeats, list(groups.values())))
        checks += [judging.load_check(level) for level in repeats]
        if decide(checks) == PASSED and not judging.num_flawed(repeats):
            sound += _median_repeats(repeats)
        notes = dict.fromkeys(note for level in repeats for note in caveats(level))
        warnings = [say("Streams {streams}: {line}", streams=streams, line=note) for note in notes]
        details += Conclusion(findings(repeats), warnings, checks=checks)

    if profile:
        settings = LoadSettings.of(profile)
        for streams in settings.streams:
            if len(groups.get(streams, [])) < settings.repeats:
                details.checks.append(judging.not_measured({"max_concurrency": streams}))

    fastest = max(sound, key=itemgetter("output_throughput"), default=None)
    opening = summary(records, fastest, all_sound=len(sound) == len(groups))
    if details.lines and details.verdict != PASSED:
        opening.headlines = [("Load", details.lines[0])]
    return opening + details


def by_streams(levels: list[Level]) -> dict[int, list[Level]]:
    """The repeats of each number of streams, the fewest streams first."""
    groups = sorted(stats.grouped(levels, "max_concurrency").items())
    return {streams: repeats for (streams,), repeats in groups}


def _median_repeats(levels: list[Level]) -> list[Level]:
    """For each number of streams that got any reply, the repeat with the median throughput."""
    served = [level for level in levels if level.get("output_throughput")]
    medians = []
    for repeats in by_streams(served).values():
        repeats.sort(key=itemgetter("output_throughput"))
        medians.append(repeats[len(repeats) // 2])
    return medians


def summary(levels: list[Level], fastest: Level | None, all_sound: bool) -> Conclusion:
    """Describe the levels with the fewest and the most streams, and the fastest sound one."""
    medians = _median_repeats(levels)
    ends = [medians[0], medians[-1]] if medians else levels[:1]
    lines = list(dict.fromkeys(map(describe, ends)))
    if fastest and len(medians) > 1:
        lines.append(_describe_fastest(fastest, all_sound))
    headlines = [_in_plain_words(fastest)] if fastest and all_sound else lines[:1]
    return Conclusion(lines, headlines=[("Load", line) for line in headlines])


def describe(level: Level) -> Sentence:
    """A level's main figures."""
    streams = level["max_concurrency"]
    if not level["output_throughput"]:
        return say("Streams {streams}: every request failed.", streams=streams)
    if level["median_decode_tok_s"]:
        line = say(
            "Streams {streams}: {total:.1f} tok/s in all; medians of {each:.1f} tok/s a "
            "stream and {ttft:.2f} s TTFT.",
            each=level["median_decode_tok_s"],
            streams=streams,
            total=level["output_throughput"],
            ttft=median_ttft_s(level),
        )
    else:  # each reply came in one piece
        line = say(
            "Streams {streams}: {total:.1f} tok/s in all; a median of {ttft:.2f} s TTFT.",
            streams=streams,
            total=level["output_throughput"],
            ttft=median_ttft_s(level),
        )
    return with_shares(line, level)


def _describe_fastest(level: Level, all_sound: bool) -> Sentence:
    if all_sound:
        return say(
            "The highest throughput observed is {total:.1f} tok/s, with streams = {streams}.",
            total=level["output_throughput"],
            streams=level["max_concurrency"],
        )
    return say(
        "The fastest level with no fault has {total:.1f} tok/s, at streams = {streams}.",
        total=level["output_throughput"],
        streams=level["max_concurrency"],
    )


def _in_plain_words(level: Level) -> Sentence:
    line = say(
        "With requests sent {streams} at a time, the server wrote {total:.1f} tokens a "
        "second in all, and a typical reply began after {ttft:.2f} s.",
        streams=level["max_concurrency"],
        total=level["output_throughput"],
        ttft=median_ttft_s(level),
    )
    return with_shares(line, level)


def median_ttft_s(level: Level) -> float:
    return (level["median_ttft_ms"] or 0) / 1000


def with_shares(line: Sentence, level: Level) -> Sentence:
    """A level's sentence, followed by its goodput and its share of bad replies."""
    good_share = level.get("good_share")
    if good_share is not None:
        line = say(
            "{line} Goodput: {goodput:.3g} requests a second, {share:.1%} of those sent.",
            line=line,
            goodput=level["request_goodput"] or 0.0,
            share=good_share,
        )
    if bad_share := level.get("bad_share"):
        line = say("{line} Bad replies: {share:.1%}.", line=line, share=bad_share)
    return line


def findings(repeats: list[Level]) -> list[Sentence]:
    """Sentences on the unanswered requests and the garbled replies of one level's repeats."""
    lines = [_unanswered(level) for level in repeats if level["failed"]]
    if judging.num_flawed(repeats):
        lines.append(_garbled(repeats))
    return lines


def _unanswered(level: Level) -> Sentence:
    return say(
        "At {level}, {count} of {total} requests got no answer. The first: {error}",
        level=judging.label(level),
        error=clip(next(iter(level["errors"]), ""), 300),
        count=level["failed"],
        total=level["num_prompts"],
    )


def _garbled(repeats: list[Level]) -> Sentence:
    first = next(reply for level in repeats for reply in level.get("flaws") or ())
    return say(
        "At {level}, {count} of {total} replies are garbled. One has {flaw}: {text}",
        level=judging.label(repeats[0]),
        flaw=form.describe(first["flaw"]),
        text=repr(first["text"]),
        count=judging.num_flawed(repeats),
        total=judging.total(repeats, "num_prompts"),
    )


def caveats(level: Level) -> Iterator[Sentence]:
    """What explains a level's figures. What puts them in doubt is in its checks."""
    num_streams = min(level.get("max_concurrency", 0), level["num_prompts"])
    if 0 < level["peak_decoding"] <= num_streams / 2:
        yield say(
            "At most {count} decoded at once; the rest were waiting.", count=level["peak_decoding"]
        )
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
        yield say(
            "The average reply ended after {mean:.0f} of {limit} tokens.",
            mean=level["total_output_tokens"] / level["completed"],
            limit=level["output_tokens"],
        )
    if level["preemptions"]:
        yield say("Requests were preempted for lack of KV cache.")
    if level["gpu_total_bytes"]:
        headroom_bytes = level["gpu_total_bytes"] - (level["gpu_used_bytes"] or 0)
        if headroom_bytes < THIN_HEADROOM_BYTES:
            yield say(
                "GPU headroom fell to {size}. A first long request may fail.",
                size=bytes_label(headroom_bytes),
            )
