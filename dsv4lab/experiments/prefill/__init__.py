"""The prefill: the time to the first token of a long prompt, and what the prefix cache does to it.

    lab = dsv4lab.open(stage="load", prefill_tokens="8K", evict_tokens="1M", isolation_tokens="32K")
    prefills = prefill.by_state(lab)  # 8K tokens: first after a start, warm and cold, and cached
    evictions = prefill.eviction(lab)  # a needle, then 128 other prompts, then the same needle
    waits = prefill.isolation(lab)  # a short request that is sent just behind 32K tokens
    lab.conclude(prefill.conclude(prefills, evictions, waits, lab.profile))

states.py, evicting.py and waiting.py each measure and judge one of the three. timing.py sends the
requests, also for the gates, the sweep and the profiler.
"""

from dsv4lab.conclusion import Conclusion, say
from dsv4lab.experiments import stats
from dsv4lab.experiments.load.stage import LoadSettings
from dsv4lab.experiments.prefill import evicting, states, waiting
from dsv4lab.experiments.prefill.states import State
from dsv4lab.experiments.prefill.timing import behind, cold, durations, fresh_prompt, warm_up
from dsv4lab.frames import Frame, Rows, to_frame, to_rows
from dsv4lab.lab import Lab
from dsv4lab.profile import Profile
from dsv4lab.verdicts import PASSED, Check

__all__ = ["by_state", "conclude", "eviction", "isolation"]
# For the other experiments
__all__ += ["behind", "cold", "durations", "fresh_prompt", "warm_up"]


def by_state(lab: Lab) -> Frame:
    """Time a prefill in three states: first after a start, warm and cold, and cached.

    The first is the launch's warm-up, unless `load.restart_for_prefill` is set.
    """
    return to_frame(states.time_each(lab))


def eviction(lab: Lab) -> Frame:
    """Ask a needle, then `load.evict_tokens` of other prompts, then the same needle."""
    record = evicting.ask_around_an_eviction(lab)
    if not record:
        return to_frame([])
    return to_frame([record], *evicting.columns(record))


def isolation(lab: Lab) -> Frame:
    """Measure how long a short request waits behind a prompt of `load.isolation_tokens`."""
    return to_frame(waiting.time_waits(lab))


def conclude(
    prefills: Rows, evictions: Rows, isolations: Rows, profile: Profile | None = None
) -> Conclusion:
    """Sum up `by_state`, `eviction` and `isolation`. What `profile` plans must be among them."""
    settings = LoadSettings.of(profile) if profile else None
    rows_by_state = stats.grouped(to_rows(prefills), "state")
    evicted: list[evicting.Eviction] = to_rows(evictions)
    waits: list[waiting.Wait] = to_rows(isolations)

    conclusion = Conclusion([])
    for rows in rows_by_state.values():
        conclusion += states.conclude(rows)
    for row in evicted:
        conclusion += evicting.conclude(row)
    if waits:
        conclusion += waiting.conclude(waits, settings.prefill_repeats if settings else len(waits))
    if not settings:
        return conclusion

    run_it_all = say("Not every planned request was asked and judged. Run the whole stage.")
    has_both_states = (State.WARM,) in rows_by_state and (State.CACHED,) in rows_by_state
    # A cold request that failed is not asked again, and its own check already says so.
    explains_the_gap = bool(rows_by_state) and conclusion.verdict != PASSED
    if settings.prefill_tokens and not (has_both_states or explains_the_gap):
        conclusion.checks.append(Check.not_made(say("the prefill"), run_it_all))
    if settings.evict_tokens and not evicted:
        why = run_it_all if settings.prefill_tokens else say("It needs load.prefill_tokens.")
        conclusion.checks.append(Check.not_made(evicting.NAME, why))
    if settings.isolation_tokens and not waits:
        conclusion.checks.append(Check.not_made(waiting.NAME, run_it_all))
    return conclusion
