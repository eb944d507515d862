"""Asking trials. Each gives a record, and a trial that the run has stored is not asked again."""

import itertools
from operator import itemgetter
from typing import cast

from dsv4lab.base.files import Json
from dsv4lab.client.endpoint import Endpoint
from dsv4lab.client.reply import MAX_STORED_CHARS, Reply, server_fault
from dsv4lab.conclusion import tokens_label
from dsv4lab.experiments.needle import judging, prompting
from dsv4lab.experiments.needle.records import NeedleRecord
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.experiments.needle.wording import SHIPPED, Trial, Wording
from dsv4lab.lab import Lab
from dsv4lab.runs import kept_prompts


def ask_planned(
    lab: Lab, wording: Wording = SHIPPED, salt: str | None = None
) -> list[NeedleRecord]:
    """Ask a trial for each of the profile's lengths, depths and repeats, the shortest first."""
    settings = NeedleSettings.of(lab.profile)
    places = itertools.product(settings.lengths, settings.depths, range(settings.repeats))
    trials = [Trial(tokens, depth, repeat) for tokens, depth, repeat in places]

    # Asking for the server's limit starts the server, which stored trials do not need.
    all_stored = all(lab.stored("needle", _question(lab, trial, wording)) for trial in trials)
    prompting.check_lengths(settings.lengths, None if all_stored else lab.endpoint.max_model_len)

    records = []
    for trial in trials:
        record = ask(lab, trial, wording, salt=salt)
        records.append(record)
        if settings.compare_cached and trial.repeat == 0 and not record["error"]:
            records.append(ask(lab, trial, wording, cache="cached", salt=salt))
    return records


def ask(
    lab: Lab,
    trial: Trial,
    wording: Wording = SHIPPED,
    cache: str = "cold",
    salt: str | None = None,
) -> NeedleRecord:
    """Ask one trial, and return its record. Another `cache` label asks the same prompt again.

    With a `salt`, vLLM's prefix cache serves it only from requests that had the same one.
    """
    settings = NeedleSettings.of(lab.profile)
    task = prompting.task_of(lab, trial, wording)
    question = _question(lab, trial, wording, cache)

    def request(endpoint: Endpoint) -> Json:
        # Send the prompt.
        prompt = prompting.prompt(lab, trial, wording)
        optional = {"cache_salt": salt} if salt else {}
        reply = endpoint.ask(prompt, settings.max_tokens, settings.style, optional=optional)

        # Did the server read all of it, and is the reply free of loops and garbage?
        reply = reply.unless_truncated(prompting.fitting(lab, trial.tokens, settings.max_tokens))
        may_copy = bool(wording.question)
        reply = judging.inspected(lab, reply, prompt, task.passkeys[0], settings.style, may_copy)

        # Does the reply hold the passkey?
        outcome = judging.judge(reply, task.passkeys, task.decoys)
        if wording.judge and not (reply.failure or reply.flaw):
            outcome = _users_outcome(lab, wording, question, reply, outcome)

        # `lab.measure` stores this beside the question.
        result = reply.record(outcome) | {"near_miss": None}
        if wording != SHIPPED:
            result["sentence"] = task.needles[0].strip()
            result["question"] = task.question
        if outcome == "wrong":
            result["near_miss"] = judging.near_miss(reply.text, task.passkeys)
        has_gone_wrong = outcome == "wrong" or server_fault(cast(NeedleRecord, result))
        if has_gone_wrong and (file_name := kept_prompts.keep(lab.run, prompt, ".txt")):
            result["prompt_file"] = file_name
        return result

    record: NeedleRecord = lab.measure(
        "needle", question, request, line=_progress_line, valid=wording.agrees
    )
    return record


def answered(lab: Lab, wording: Wording = SHIPPED) -> list[NeedleRecord]:
    """Every trial of this stage with this server and wording, also those that were asked before."""

    def question_of(record: NeedleRecord) -> Json:
        trial = Trial(record["target_tokens"], record["depth"], record["repeat"])
        return _question(lab, trial, wording, record["cache"])

    records = lab.answers("needle", question_of, valid=wording.agrees)
    return sorted(records, key=itemgetter("target_tokens", "depth", "repeat"))


def _question(lab: Lab, trial: Trial, wording: Wording, cache: str = "cold") -> Json:
    """All that decides a trial's answer, the server aside. It is hashed into the record's id."""
    settings = NeedleSettings.of(lab.profile)
    seed = prompting.seed_of(lab)
    _, filler_name = prompting.filler_of(settings, seed)
    question: Json = {
        "target_tokens": trial.tokens,
        "depth": trial.depth,
        "repeat": trial.repeat,
        "cache": cache,
        "key": " ".join(prompting.task_of(lab, trial, wording).passkeys),
        "filler": filler_name,
        "seed": seed,
    }
    if wording != SHIPPED:
        question["wording"] = wording.digest()
    return question | settings.model_dump(include={"task", "style", "language", "max_tokens"})


def _users_outcome(
    lab: Lab, wording: Wording, question: Json, reply: Reply, our_outcome: str
) -> str:
    """The outcome by the user's judge. An answer that was cut off is not called wrong."""
    try:
        is_right = wording.accepts(reply.text[:MAX_STORED_CHARS], question["key"])
    except Exception:  # keep the answer, which may have taken minutes
        lab.backend.store({"kind": "unjudged", **question, **reply.record("done")})
        raise
    if is_right:
        return "pass"
    return "cut_off" if our_outcome == "cut_off" else "wrong"


def _progress_line(record: NeedleRecord) -> str:
    line = f"{tokens_label(record['target_tokens']):>6} at {record['depth']:4.0%}"
    line += f"  {record['outcome']:7} {record['seconds']:7.1f} s"
    if record["cache"] == "cached":
        line += "  (asked again)"
    if record["outcome"] != "pass":
        answer = record["error"] or record["near_miss"] or record["answer"].strip()
        line += f"  {record['key']} -> {judging.quoted(answer, 120)}"
    if "flaw" in record:
        line += f"  ({record['flaw']})"
    return line
