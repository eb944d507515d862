"""Load that arrives at a rate, whatever the server does, and the highest rate within targets.

    lab = dsv4lab.open(stage="load", goodput="ttft:2000,tpot:50", search_rate=True)
    levels = rates.measure(lab)
    rates.show(lab, levels)
    lab.conclude(rates.conclude(levels, lab.profile))

On a server that meets these targets up to 5 requests a second, the search tries 1, 2, 4 and 8. It
then closes in with 5.66, 4.76 and 5.19, and names 4.76 as the highest rate.

A level at a rate is measured and checked like one of streams: see the experiment `load`.
targets.py decides whether it met the targets.
"""

import functools
import math
from operator import itemgetter

from dsv4lab.base.files import Json
from dsv4lab.client import traffic
from dsv4lab.experiments.load import measuring
from dsv4lab.experiments.load.records import SHAPE, Level
from dsv4lab.experiments.load.stage import MAX_REQUESTS, LoadSettings
from dsv4lab.experiments.rates import concluding, targets
from dsv4lab.experiments.rates.concluding import conclude
from dsv4lab.experiments.rates.reading import COLUMNS, curves, show
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile

__all__ = ["COLUMNS", "conclude", "curves", "highest", "level", "measure", "search", "show"]

WARM_UP_STREAMS = 4
FEWEST_REQUESTS = 10  # of a level whose length is not given in requests
MOST_LEVELS = 12  # of a search
CLOSE = 1.1  # a search ends when the rate that misses is within this factor of one that meets


def measure(lab: Lab) -> Frame:
    """Measure the profile's rates, and search if it says so. Earlier rates are in the frame too."""
    settings = LoadSettings.of(lab.profile)
    planned = []
    for repeat in range(settings.repeats):
        for rate in settings.rates:
            planned.append(level(lab, rate, repeat, warm=True))
    if settings.search_rate:
        planned += search(lab)
    levels = measuring.with_earlier(lab, planned, "rate", _question_today)
    return to_frame(sorted(levels, key=itemgetter("request_rate", "repeat")))


def level(
    lab: Lab, rate: float, repeat: int = 0, requests: int | None = None, warm: bool = False
) -> Level:
    """Measure one rate. Within a run, the same rate and repeat has the same arrivals."""
    question = _question(lab, rate, repeat, requests)
    seed = (lab.run.seed, repeat)
    plan_s = traffic.arrivals_s(rate, question["num_prompts"], question["arrivals"], seed)
    warm_up = functools.partial(measuring.warm_up, lab, WARM_UP_STREAMS) if warm else None
    return measuring.measure_level(
        lab, "rate", question, line=concluding.describe, plan_s=plan_s, prepare=warm_up
    )


def search(lab: Lab) -> list[Level]:
    """Double or halve the rate until one meets the targets and one misses them. Then close in."""
    settings = LoadSettings.of(lab.profile)
    rate = settings.rates[0] if settings.rates else 1.0
    highest_met = 0.0
    lowest_missed = math.inf
    levels: list[Level] = []
    while len(levels) < MOST_LEVELS and lowest_missed > CLOSE * highest_met:
        measured = level(lab, rate, warm=True)
        levels.append(measured)
        if targets.is_faulty(measured):
            break  # the search cannot pass now, and a low rate takes minutes
        if targets.are_met(measured, settings):
            highest_met = rate
        else:
            lowest_missed = rate
        if not highest_met and measured["peak_streams"] <= 1:
            break  # each request had the server to itself, so a lower rate cannot help
        rate = _next_rate(highest_met, lowest_missed)
    return levels


def highest(levels: Rows, profile: Profile) -> Level | None:
    """The level of the highest rate that met the targets, with no miss at or below it."""
    return targets.highest_met(to_rows(levels), LoadSettings.of(profile))


def _next_rate(highest_met: float, lowest_missed: float) -> float:
    if lowest_missed == math.inf:
        rate = 2 * highest_met
    elif not highest_met:
        rate = lowest_missed / 2
    else:
        rate = math.sqrt(highest_met * lowest_missed)
    return float(f"{rate:.3g}")


def _question(lab: Lab, rate: float, repeat: int, requests: int | None = None) -> Json:
    """All that decides a level, the server aside. It is hashed into the record's id."""
    settings = LoadSettings.of(lab.profile)
    usual_requests = min(max(round(rate * settings.duration_s), FEWEST_REQUESTS), MAX_REQUESTS)
    return {
        "request_rate": float(rate),
        "num_prompts": requests or usual_requests,
        "repeat": repeat,
        **settings.model_dump(include={*SHAPE, "arrivals"}),
    }


def _question_today(lab: Lab, stored: Level) -> Json:
    return _question(lab, stored["request_rate"], stored["repeat"])
