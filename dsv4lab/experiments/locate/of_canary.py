"""The canary's questions, on two of its servers: they reach every operator and each condition.

This is imported only where the canary is installed.
"""

from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import say
from dsv4lab.errors import BadInput
from dsv4lab.experiments.canary import asking, groups, needles, probes, starts
from dsv4lab.experiments.canary.coverage import left_out
from dsv4lab.experiments.canary.exhibits import gib_label
from dsv4lab.experiments.canary.needles import LOW_TOPK, OWN_TOPK, Needle
from dsv4lab.experiments.canary.probes import Probe
from dsv4lab.experiments.canary.stage import CanarySettings
from dsv4lab.experiments.locate.plans import Plan, Question, Round
from dsv4lab.lab import Lab
from dsv4lab.model import coverage
from dsv4lab.server import canary_fitting
from dsv4lab.verdicts import Check

AT_ONCE = 3
# Its decoding completes a group of 128 tokens, which no needle's does. Any answer to it is right.
ACROSS_A_GROUP = Question(
    {"prompt": list(range(10, 136)), "max_tokens": 4, "temperature": 0, "ignore_eos": True},
    judge=lambda reply: True,
)


def plans(lab: Lab) -> list[Plan]:
    settings = CanarySettings.of(lab.profile)
    longest = min(settings.longest, lab.profile.engine.max_model_len or settings.longest)
    asked = needles.chosen(longest, settings.needles)[-AT_ONCE:]
    if not asked:
        raise BadInput(f"No needle of the canary fits in max-model-len {longest}.")
    topk = OWN_TOPK if coverage(OWN_TOPK, asked[-1].length) < 1 else LOW_TOPK
    probed = probes.chosen(topk, longest)
    short = [_question(probe, topk) for probe in probed if probe.token != probes.INDEXER]
    of_keys = [_question(probe, topk) for probe in probed if probe.token == probes.INDEXER]
    batch = [_question(needle, topk) for needle in asked]
    alone = batch[-1:]

    first = [
        Round(say("the probes"), short, "probes"),
        Round(say("a needle alone"), alone, "alone", needs="selection"),
    ]
    flags = lab.profile.engine.flags
    if flags.get("enable-prefix-caching") is not False:
        first.append(Round(say("a needle from the prefix cache"), alone, "alone", "cache hit"))
    several = [*batch, *of_keys, ACROSS_A_GROUP]
    is_batched = flags.get("max-num-seqs") != 1
    first.append(
        Round(say("several prompts at once"), several, "all", "batch" if is_batched else None)
    )
    second = []
    if canary_fitting.canary_can_speculate(lab.profile):
        second.append(Round(say("the probes with speculation"), short, "drafts", needs="drafts"))
    if settings.distances:
        distance = settings.distances[-1]
        name = say("a needle in blocks beyond {distance}", distance=gib_label(distance))
        second.append(Round(name, alone, "far", distance=distance))

    made = [Plan(starts.serving(lab, topk), lambda _: first, _left_out(lab, asked[-1]))]
    if second:
        made.append(Plan(starts.deep(lab, topk), lambda _: second))
    return made


def _left_out(lab: Lab, longest: Needle) -> list[Check]:
    name = say("the real model, and prompts beyond {tokens:,} tokens", tokens=longest.prompt_tokens)
    why = say("These were the canary's questions. Use --needle or --replay for those.")
    checks = [Check.not_offered(name, why), *left_out(lab.profile)]
    if not CanarySettings.of(lab.profile).distances:
        checks.append(Check.not_offered(say("far blocks"), say("canary.distances is empty.")))
    return checks


def _question(item: Needle | Probe, topk: int) -> Question:
    def judge(reply: Reply) -> bool | None:
        if not reply.logprobs:
            return None
        is_right, facts = item.judge(topk, *asking.steps_of(reply.logprobs))
        errors = facts["step_errors"]
        return is_right and sum(errors) <= groups.NEEDLE_TOLERANCE * len(errors)

    body = {
        "prompt": item.prompt,
        "max_tokens": len(item.answer),
        "temperature": 0,
        "logprobs": needles.COMPARED,
    }
    expected = item.task.passkeys[0] if isinstance(item, Needle) else None
    return Question(body | asking.AS_TOKENS, judge, expected, is_the_canarys=True)
