"""A level of load whose replies were garbled or lost, for a bug report."""

import itertools
from collections.abc import Iterator
from typing import Any

from dsv4lab.client import traffic
from dsv4lab.client.reply import server_fault
from dsv4lab.experiments import stats
from dsv4lab.experiments.load import judging
from dsv4lab.experiments.load.judging import SAMPLING_NOISE
from dsv4lab.experiments.load.records import measured_levels
from dsv4lab.report.bug_report.runner import Asked, Wrong
from dsv4lab.report.bug_report.symptom import FailedStage, Request, Symptom, got, tries_at


def symptoms(stage: FailedStage) -> Iterator[Symptom]:
    """A level's prompts are drawn at random and are not kept, so others like them are sent."""
    levels = [level for level in measured_levels(stage.records) if "max_concurrency" in level]
    for level in sorted(levels, key=lambda each: each["max_concurrency"]):
        requests = [r for r in stage.of("stream") if r["batch"] == level["batch"]]
        if lost := list(filter(server_fault, requests)):
            yield _symptom(stage, level, "requests fail", got(lost[0]), lost[0], len(lost))
        elif judging.is_broken([level]):
            flaw = next((each for each in level["flaws"] if not each["late"]), level["flaws"][0])
            what = f"replies have {flaw['flaw']}"
            yield _symptom(stage, level, what, repr(flaw["text"]), level, level["sure"])


def _symptom(
    stage: FailedStage, level: Any, what: str, seen: str, record: Any, wrong: int
) -> Symptom:
    streams = level["max_concurrency"]
    strength = stage.strength(level)
    sampling = {name: level[name] for name in ("temperature", "top_p")}
    if level["ignore_eos"]:
        sampling["ignore_eos"] = True
    ending = traffic.OPENING if level["style"] == "completion" else ""
    requests = []
    for prompt in itertools.islice(traffic.prompts(level["prompt_words"]), streams):
        body = stage.body(
            level | {"max_tokens": level["output_tokens"]}, prompt + ending, level["style"]
        )
        requests.append(Request(body | sampling | {"stream": True}, {"model": strength}))
    tries = tries_at(min(wrong, level["num_prompts"] // streams), level["num_prompts"] // streams)
    noise = stats.most_by_chance(
        tries * streams, judging.NOISE_RATES[strength], judging.NOISE_P_VALUE
    )
    return Symptom(
        f"{what} with {streams} concurrent requests" if streams > 1 else what,
        expected="Every request is answered, in plain prose.",
        got=seen,
        record=record,
        rounds=[requests],
        judge=judge_prose,
        tries=tries,
        asked=f"The replies are streamed, with temperature {level['temperature']:g}.",
        script_note="Its prompts are like those of the run, which drew them at random.",
        seen=[f"Wrong: {wrong} of {level['num_prompts']}."],
        options={"excused_misses": noise},
    )


def judge_prose(asked: list[Asked]) -> Iterator[Wrong]:
    """A right reply is not garbled. Sampling alone gives a slight flaw now and then."""
    for each in asked:
        style = "chat" if "messages" in each.body else "completion"
        exchange = [(each.prompt, each.reply)]
        for flawed in traffic.flawed_replies(
            exchange, each.expect["model"], style, "ignore_eos" in each.body
        ):
            may_be_noise = each.body["temperature"] > 0 and flawed["flaw"] in SAMPLING_NOISE
            if not flawed["late"]:
                yield Wrong(f"a reply has {flawed['flaw']}: {flawed['text']!r}", not may_be_noise)
