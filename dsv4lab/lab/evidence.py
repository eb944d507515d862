"""Which stored answers count, and the checks that every conclusion gets.

An experiment judges the answers that it is given. This module asks whether those were all that the
notebook asked, and whether they came from the server as it is now. docs/verdicts.md has the rules.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.client.reply import is_final
from dsv4lab.conclusion import Conclusion, Sentence, as_sentence, say
from dsv4lab.lab import request_checks
from dsv4lab.lab.ledger import Ledger
from dsv4lab.runs.results import Results
from dsv4lab.server.lifecycle import Server
from dsv4lab.verdicts import FAILED, Check

OWN_TEST = say("its author's own test")


class Evidence:
    """The evidence of one opened lab. The labs that `at` and `target` make share it."""

    def __init__(self, results: Results, server: Server, ledger: Ledger, is_read: bool) -> None:
        self.results = results
        self.run = results.run
        self.ledger = ledger
        self.is_read = is_read  # the user named the run, so its stored answers stand
        self._own_server = server
        self._servers = {files.digest(None): server}  # that were asked, by their settings

    def add(self, record: Any, server: Server) -> None:
        self.ledger.add(record)
        self._servers[files.digest(record.get("settings"))] = server

    def stands(self, record: Any, server: Server) -> bool:
        """Whether a stored answer is evidence for the server as it is now."""
        if self.is_read:
            return True
        is_its_own = server.gave(record)
        if is_its_own is not None:
            return is_its_own
        # Nothing shows whether it is the same server. A stage that has concluded asks again.
        return bool(record["kind"] == "ask" or record["time"] > self.results.concluded_at())

    def needs_no_retry(self, record: Any, server: Server) -> bool:
        """Whether a stored attempt settles its question, so that it is not asked again."""
        if not self.stands(record, server):
            return False
        if record["outcome"] == "timeout":
            waited_as_long = record["seconds"] >= 0.99 * server.profile.requests.timeout_s
            return waited_as_long and not server.was_lost_after(record)
        return is_final(record)

    def in_words(self, sentence: str, holds: bool | None) -> Conclusion:
        """A user's own conclusion. `holds` is the result of their own test, if they gave one."""
        requests = [record for record in self._in_view() if "outcome" in record]
        checks = [Check.fact(OWN_TEST, holds is not False)]
        num_wrong = sum(map(request_checks.is_wrong, requests))
        if self.results.is_shipped:
            why = say(
                "A sentence does not judge a shipped stage. Give the stage a name of your own."
            )
            checks.append(Check.not_made(say("the stage's own checks"), why))
        elif num_wrong and holds is None:
            why = say(
                "Of {total} answers, {count} were wrong. Say with passed= whether that passes.",
                count=num_wrong,
                total=len(requests),
            )
            checks = [Check.not_made(OWN_TEST, why)]
        if not requests and not self.results.is_shipped:
            why = say("This stage asked it nothing.")
            checks.append(Check.not_offered(say("the server's answers"), why))
        return Conclusion([as_sentence(sentence)], checks=checks) + request_checks.judge_form(
            requests
        )

    def _in_view(self) -> list[Any]:
        """What the lab's frame has: what this notebook asked, or else all of the stage's."""
        return list(self.ledger.records().values()) or self.run.requests(stage=self.results.stage)

    def beside_an_experiment(self, holds: bool | None) -> Conclusion:
        """What a user adds to an experiment's conclusion: a test, and questions of their own."""
        checks = [Check.fact(OWN_TEST, False)] if holds is False else []
        conclusion = Conclusion([], checks=checks)
        if self.results.optional:
            asked = self.ledger.records().values()
            conclusion += request_checks.judge_form([r for r in asked if r["kind"] == "ask"])
        return conclusion

    def settle(self, conclusion: Conclusion) -> Json:
        """Add the checks of the evidence itself to a conclusion, and store it."""
        asked = self.ledger.records()
        ids = dict.fromkeys(id for check in conclusion.checks for id in check.answers)
        cited = self._last_attempts(ids)
        # Rows that were made by hand name no record. They are taken to be of the stage's own kind.
        like = cited or [{"kind": self.results.stage, "id": None}]
        added = request_checks.judge_left_out(
            like, [record for record in self._in_view() if "id" in record]
        )

        if how := self._other_server(conclusion, cited, asked):
            why = say(
                "They are not all from the server as it is now: {how}. Run the notebook again.",
                how=how,
            )
            added.checks.append(Check.not_made(say("the answers"), why))

        used = asked | {record["id"]: record for record in cited}
        since = max(self.results.opened_at, self.results.concluded_at())
        if older := [record for record in used.values() if record["time"] < since]:
            added.lines.append(_when_given(older))

        # The report leaves out the failures of these, such as that of a field since mended.
        stored = self.run.records.last_attempts("ask", self.results.stage)
        if dropped := [r["id"] for r in stored if r["error"] and r["id"] not in used]:
            added.facts["no_longer_asked"] = dropped

        notes = dict.fromkeys(note for server in self._servers.values() for note in server.notes)
        added.warnings += [note for note in notes if note not in conclusion.warnings]
        if self.results.is_shipped:
            added += self._failures_that_stand(conclusion, set(ids))
        return self.results.conclude(conclusion + added)

    def _last_attempts(self, ids: Iterable[str]) -> list[Any]:
        return [attempts[-1] for attempts in map(self.run.records.with_id, ids) if attempts]

    def _failures_that_stand(self, conclusion: Conclusion, cited: set[str]) -> Conclusion:
        """Keep a failure until its answers are judged again. Other questions mend nothing."""
        parameters = self.results.parameters
        standing = []
        for failure in self.results.fact("standing_failures") or ():
            if failure["parameters"] == parameters:
                continue
            unjudged = self._last_attempts(set(failure["answers"]) - cited)
            own = [record for record in unjudged if "settings" not in record]
            if any(self.stands(record, self._own_server) for record in own):
                standing.append(failure)
        added = Conclusion([])
        if standing:
            why = say(
                "With other parameters, this server failed: {checks}. Go back to those, or "
                'open the lab with run="new".',
                checks=", ".join(dict.fromkeys(each["check"] for each in standing)),
            )
            added.checks.append(Check.not_made(say("an earlier failure"), why))
        new = [
            {"check": str(check.name), "parameters": parameters, "answers": check.answers}
            for check in conclusion.checks
            if check.verdict == FAILED and check.answers
        ]
        if standing or new:
            added.facts["standing_failures"] = standing + new
        return added

    def _other_server(self, conclusion: Conclusion, cited: list[Any], asked: Json) -> str | None:
        """Why the answers of a conclusion do not all speak of the server as it is now."""
        starts = {start for check in conclusion.checks for start in check.servers}
        if starts - {record.get("start") for record in self.run.records.of()}:
            return say("some are of another run")
        if self.results.is_shipped and any("engine.url" in r.get("settings", {}) for r in cited):
            return say("some are from another address than this run's")
        opened_at = self.results.opened_at
        unasked = [r for r in cited if r["id"] not in asked and r["time"] < opened_at]
        if not all(self.stands(record, self._own_server) for record in unasked):
            return say("some are from an earlier time, and were not asked again")
        for settings, server in self._servers.items():
            given = [record for record in cited if files.digest(record.get("settings")) == settings]
            is_only_read = self.is_read and all(record["time"] < opened_at for record in given)
            if given and not is_only_read and (how := server.changed(given)):
                return how
        return None


def _when_given(records: list[Any]) -> Sentence:
    """The sentence that dates the stored answers on which a result rests."""
    times = [record["time"] for record in records]
    first = date(min(times))
    last = date(max(times))
    if first == last:
        return say("Stored results reused: {count}, given at {time}.", count=len(times), time=last)
    return say(
        "Stored results reused: {count}, given from {first} to {last}.",
        count=len(times),
        first=first,
        last=last,
    )


def date(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment).astimezone():%Y-%m-%d %H:%M %z}"
