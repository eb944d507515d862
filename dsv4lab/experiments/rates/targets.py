"""Whether a level at a rate met the latency targets of `load.goodput`."""

from operator import itemgetter

from dsv4lab.experiments.load import judging
from dsv4lab.experiments.load.records import Level
from dsv4lab.experiments.load.stage import LoadSettings

LATE_MS = 10  # a smaller delay is noise


def are_met(level: Level, settings: LoadSettings) -> bool:
    """Whether every request got a sound answer, enough of them in time, at a rate that can last."""
    if level["failed"] or is_faulty(level) or cannot_keep_up(level, settings):
        return False
    return (level["good_share"] or 0) >= settings.good_share


def lowest_miss(levels: list[Level], settings: LoadSettings) -> Level | None:
    missed = [level for level in levels if not are_met(level, settings)]
    return min(missed, key=itemgetter("request_rate"), default=None)


def highest_met(levels: list[Level], settings: LoadSettings) -> Level | None:
    """The level of the highest rate that met the targets, with no miss at or below it."""
    if miss := lowest_miss(levels, settings):
        levels = [level for level in levels if level["request_rate"] < miss["request_rate"]]
    return max(levels, key=itemgetter("request_rate"), default=None)


def is_faulty(level: Level) -> bool:
    """Whether the level has a fault that too high a rate does not explain."""
    return judging.is_broken([level]) or level["failed"] > level["overloaded"]


def growing_ttft_ms(level: Level) -> tuple[float, float] | None:
    """The median TTFT of the level's first and last third, if it grew as it does in a queue."""
    first_ms, last_ms = level["ttft_trend_ms"] or (0, 0)
    return (first_ms, last_ms) if last_ms > 1.5 * first_ms + LATE_MS else None


def cannot_keep_up(level: Level, settings: LoadSettings) -> bool:
    """Whether a growing queue would break a target if the level lasted twice as long."""
    growth = growing_ttft_ms(level)
    if not growth:
        return False
    first_ms, last_ms = growth
    later_ttft_ms = last_ms + 1.5 * (last_ms - first_ms)  # the two lie two thirds of a level apart
    decoding_ms = (level["median_e2el_ms"] or 0) - (level["median_ttft_ms"] or 0)
    expected_ms = {"ttft": later_ttft_ms, "e2el": later_ttft_ms + decoding_ms}
    return any(expected_ms.get(name, 0) > target_ms for name, target_ms in settings.goodput.items())
