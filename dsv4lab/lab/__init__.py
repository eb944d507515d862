"""The one object of a notebook: it asks a server, stores the answers, and keeps what is shown.

    lab = dsv4lab.open("mini", stage="mine")
    lab.ask("What is the capital of France?")    # `ask` builds the question for `measure`
    lab.table("answers", "Answers", lab.frame())
    lab.conclude("It answers.")

`measure` is the way of a request: it returns the stored answer, or else asks the `backend` and adds
the answer to the run. The server's and the client's code is loaded with the first question.
"""

from __future__ import annotations

import contextlib
import copy
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self, cast

from dsv4lab import display, experiments, profile, verdicts
from dsv4lab.base import files
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion, as_sentence
from dsv4lab.errors import BadInput, Failed, NotJudged
from dsv4lab.frames import Frame, Rows, to_json
from dsv4lab.lab.ledger import Ledger
from dsv4lab.profile import Profile, Settings
from dsv4lab.runs import Run
from dsv4lab.runs.records import UNANSWERED, Ask
from dsv4lab.runs.results import Results

if TYPE_CHECKING:
    from dsv4lab.client import form
    from dsv4lab.client.endpoint import Endpoint
    from dsv4lab.lab.evidence import Evidence
    from dsv4lab.server.lifecycle import Server
    from dsv4lab.server.registry import RunningServer

SCRATCH = "scratch"  # the stage of a lab that names none
Hook = Callable[[], object] | None  # called just before a request that is really sent
Observer = Callable[[Any, bool], None]  # gets each finished request, and whether it was reused


class Lab:
    """A profile at work on one stage of a run. `dsv4lab.open` makes one."""

    def __init__(
        self,
        run: Run,
        profile: Profile,
        stage: str = SCRATCH,
        keep_server: bool = False,
        *,
        results: Results | None = None,
        run_was_named: bool = False,
    ) -> None:
        self.run = run
        self.profile = profile
        self.stage = stage
        self.keep_server = keep_server
        self.results = results or Results(run, stage)
        self.ledger = Ledger()
        self.labels: Json = {"stage": stage}  # stored with each request, and part of its id
        self.observer: Observer | None = None
        self._run_was_named = run_was_named

    @cached_property
    def backend(self) -> Server:
        """The profile's server. It starts only when something has to be asked."""
        from dsv4lab.server.lifecycle import Server

        server = Server(self.run, self.profile, self.stage, self.keep_server)
        return cast(Server, vars(self).setdefault("backend", server))  # one, for every thread

    @cached_property
    def evidence(self) -> Evidence:
        """Which stored answers count, and the checks that every conclusion gets."""
        from dsv4lab.lab.evidence import Evidence

        evidence = Evidence(self.results, self.backend, self.ledger, is_read=self._run_was_named)
        return cast(Evidence, vars(self).setdefault("evidence", evidence))

    def __repr__(self) -> str:
        return f"<Lab: the stage {self.stage} of the run {self.run.name}>"

    @property
    def settings(self) -> Json:
        """This stage's own section of the profile."""
        section = experiments.every(self.stage)[self.stage].section
        return dict(profile.value(self.profile, section) or {})

    @property
    def strength(self) -> form.Model:
        """What may be expected of the model. Only a stand-in is weak, whatever its name says."""
        return "weak" if self.backend.is_stand_in else "strong"

    def at(self, settings: Settings, *, planned: bool = False) -> Self:
        """This lab under other settings, with the same run and stage.

        `planned` says that a failure is wanted, so no preflight prevents it.
        """
        other = self._copy()
        other.profile = profile.change(self.profile, settings)
        if other.profile.model != self.profile.model:  # it needs a runtime tree of its own
            other.profile = profile.change(other.profile, {"model.run_dir": None})
        other.backend = self.backend.for_profile(other.profile, planned)
        return other

    def target(
        self, labels: Json | None = None, *, fresh: bool = False, observe: Observer | None = None
    ) -> Self:
        """This lab with a connection of its own.

        `labels` go into its records. With `fresh`, its first request restarts the server.
        `observe` takes the place of all printing.
        """
        other = self.labelled(labels or {})
        other.observer = observe or self.observer
        other.backend = replace(self.backend, fresh=fresh, verbose=not other.observer)
        return other

    def labelled(self, labels: Json) -> Self:
        """This lab on the same connection, with more labels in its records."""
        other = self._copy()
        other.labels = self.labels | labels
        other.backend = self.backend
        return other

    def _copy(self) -> Self:
        other = copy.copy(self)
        other.evidence = self.evidence  # one notebook has one, whatever it varies
        return other

    # The server

    @property
    def endpoint(self) -> Endpoint:
        """The server's API. Asking for it starts the server, if need be."""
        return self.backend.endpoint()

    def server(self, fresh: bool = False) -> RunningServer:
        """The running server that matches the profile, or a new one."""
        return self.backend.start(fresh)

    def release(self) -> None:
        """Stop the run's servers, unless another run uses them."""
        from dsv4lab.server import registry

        registry.release(self.run.key)

    # Asking

    def ask(
        self,
        prompt: str | list[Json] | None = None,
        *,
        messages: list[Json] | None = None,
        max_tokens: int = 256,
        tools: list[Json] | None = None,
        logprobs: int | None = None,
        style: str = "chat",
        thinking: bool | None = None,
        extra_body: Json | None = None,
        may_fail: bool = False,
        **columns: Any,
    ) -> Ask:
        """Ask one question, as text or as messages, and return its record.

        Sampling settings such as `temperature` are sent, and decoding is greedy without them. Any
        other keyword becomes a column. The same call is answered from the run, but each call that
        samples with no `seed` gets a sample of its own. With `may_fail`, an error or a garbled
        reply does not keep the stage from passing.
        """
        from dsv4lab.lab import asking

        asked = to_json(messages or prompt)
        columns = to_json(columns)
        if not asked or (messages and prompt) or style not in ("chat", "completion"):
            raise BadInput("Give either a prompt or messages, in the style chat or completion.")
        asking.check_columns(columns, self.labels)
        body = asking.body(columns, max_tokens, tools, logprobs, style)
        body |= to_json(extra_body or {})
        question = asking.Question(asked, body, style, thinking)
        stored = columns | question.columns()
        if may_fail:
            stored["may_fail"] = True
        if question.is_sampled:
            number = self.ledger.next_sample(self._id("ask", stored))
            stored |= question.columns(sample=number)

        def send(endpoint: Endpoint) -> Json:
            return question.send(endpoint, self.strength)

        def is_settled(record: Ask) -> bool:
            if record["outcome"] == "error":  # a server that may have been mended is asked again
                return self.evidence.is_read or bool(self.backend.gave(record))
            return question.was_inspected(record, self.strength)

        return cast(Ask, self.measure("ask", stored, send, valid=is_settled))

    def measure(
        self,
        kind: str,
        question: Json,
        request: Callable[[Endpoint], Json],
        *,
        line: Callable[[Any], str | None] | None = None,
        prepare: Hook = None,
        valid: Callable[[Any], bool] | None = None,
        recover: bool = True,
    ) -> Any:
        """The record of one question: the stored one, or else a new one from `request`.

        `question` must hold all that decides the answer, the server aside. `line` words a new
        record for the user. `prepare` runs before each request that is really sent. `valid` can
        turn a stored record down. With `recover`, a lost server is restarted and asked again.
        """
        id = self._id(kind, question)
        with self.run.records.asking(id):
            record = self.stored(kind, question)
            if record and (valid is None or valid(record)):
                return self.observe(record, reused=True)
            self.results.touch()
            while True:
                if prepare:
                    prepare()
                record = self._attempt(kind, id, question, request)
                if record is None:
                    continue
                self.observe(record, reused=False)
                if line and not self.observer and (text := line(record)):
                    print(text)
                is_unanswered = record["outcome"] in UNANSWERED
                if not (is_unanswered and recover and self.backend.recover(record)):
                    return record

    def _attempt(
        self, kind: str, id: str, question: Json, request: Callable[[Endpoint], Json]
    ) -> Any:
        """Send the request once, and store its record. None if the server was lost before that."""
        from dsv4lab.client.endpoint import Unanswered

        endpoint = self.endpoint
        try:
            return self._store(kind, id, endpoint, question | request(endpoint))
        except Unanswered as error:  # a token count that the request needed
            lost = self._store("counting", f"counting for {id}", endpoint, error.record)
            if self.backend.recover(lost):
                return None
            raise

    def stored(self, kind: str, question: Json) -> Any:
        """The last attempt at a question. None if there is none, or it deserves another."""
        attempts = self.run.records.with_id(self._id(kind, question))
        if attempts and self.evidence.needs_no_retry(attempts[-1], self.backend):
            return attempts[-1]
        return None

    def answers(
        self, kind: str, question_of: Callable[[Any], Json], valid: Callable[[Any], bool] = bool
    ) -> list[Any]:
        """All that this server has answered in this stage, also when it was run before.

        `question_of` says how a record's question would be put now. One that differs is left out,
        and so is one that `valid` turns down. The conclusion must account for all the others.
        """
        answers = []
        for record in self.run.records.last_attempts(kind, self.stage):
            has_our_labels = self.labels.items() <= record.items()
            if not has_our_labels or record["id"] != self._id(kind, question_of(record)):
                continue
            if self.evidence.stands(record, self.backend) and valid(record):
                self.evidence.add(record, self.backend)
                answers.append(record)
        return answers

    def count(self, prompt: str, style: str = "chat") -> int:
        """A prompt's tokens. Counts are stored, since without /tokenize each costs a prefill."""
        id = files.digest("count", self.backend.identity.tokenizer, style, prompt)
        if not self.run.records.with_id(id):
            tokens = self.endpoint.count(prompt, style)
            self.run.records.add({"kind": "count", "id": id, "tokens": tokens})
        return int(self.run.records.with_id(id)[-1]["tokens"])

    def observe(self, record: Any, reused: bool) -> Any:
        """Tell the user and the observer of a finished request, and return it."""
        self.evidence.add(record, self.backend)
        if reused and self.results.shown and not self.results.reused:
            print(f'Reusing results stored in {self.run.name}. Set run to "new" to ask again.')
        self.results.reused += reused
        if self.observer:
            self.observer(record, reused)
        return record

    def _id(self, kind: str, question: Json) -> str:
        return files.digest(kind, self.backend.identity.answers, self.labels, question)

    def _store(self, kind: str, id: str, endpoint: Endpoint, facts: Json) -> Any:
        attempt = len(self.run.records.with_id(id)) + 1
        head = {"kind": kind, "id": id, "attempt": attempt, "start": endpoint.start}
        return self.backend.store(head | self.labels | facts)

    # Results

    def frame(self, kind: str | None = None, *, earlier: bool = False) -> Frame:
        """What this notebook has asked, one request a row. A setting that `at` varied is a column.

        With `earlier`, or before anything is asked, it has all that the stage has ever asked.
        """
        from dsv4lab.runs import framing

        asked = {} if earlier else self.ledger.records()
        kinds = {record["kind"] for record in asked.values()}
        records = self.run.requests(kind, self.stage)
        current = [r for r in records if r.get("id") in asked or r["kind"] not in kinds]
        return framing.of_records(self.run, current)

    def table(self, name: str, title: str, rows: Rows, folded: bool = False) -> None:
        """Show a DataFrame or a list of dicts, and keep it for the report."""
        self.results.add_rows("table", name, title, rows, folded=folded)

    def trials(self, name: str, title: str, rows: Rows, by: str) -> None:
        """Show needle trials, which the report lays out by length and by the column `by`."""
        self.results.add_rows("trials", name, title, rows, by=by)

    def text(self, name: str, title: str, text: str, folded: bool = False) -> None:
        """Show plain text, and keep it for the report."""
        self.results.add_text(name, title, text, folded)

    def figure(self, name: str, title: str, figure: Any) -> None:
        """Show a Figure, an Axes or a seaborn grid, and keep it for the report. None is left out.

        A line under the picture says what it was measured on, and so travels with a download.
        It is drawn in English and in Chinese.
        """
        from dsv4lab.lab import figures

        images = {} if figure is None else figures.images(self, figure)
        self.results.add_figure(name, title, images)

    def conclude(self, conclusion: Conclusion | str, passed: bool | EllipsisType = ...) -> None:
        """End the stage. What it has shown replaces the stage's earlier results.

        `passed` is the result of your own test. A conclusion that failed, or could not be judged,
        is stored first and then raised.
        """
        if not isinstance(conclusion, Conclusion | str):
            raise BadInput(f"A conclusion is a sentence, not {repr(conclusion)[:80]}.")
        if isinstance(passed, Iterable) or callable(passed):  # either would count as true
            raise BadInput(f"passed is True or False, not {repr(passed)[:80]}.")
        holds = None if passed is ... else bool(passed)
        if isinstance(conclusion, str):
            conclusion = self.evidence.in_words(conclusion, holds)
        else:
            conclusion += self.evidence.beside_an_experiment(holds)
        if self.results.optional:
            conclusion = self._as_a_headline(conclusion)
        stored = self.evidence.settle(conclusion)
        display.conclusion(stored)
        if not self.run.runner():  # a runner has the next stage's notebook, and server, to mind
            self._remove_executed_notebook()
            self.backend.leave()
        text = " ".join(line["text"] for line in stored["lines"])
        if stored["verdict"] == verdicts.FAILED:
            raise Failed(text)
        if stored["verdict"] == verdicts.NOT_JUDGED:
            raise NotJudged(text)

    def _as_a_headline(self, conclusion: Conclusion) -> Conclusion:
        """A stage of the user's has one line on the run's card, and is no gate."""
        topic = self.stage.replace("_", " ")
        headlines = [(topic, as_sentence(line)) for line in conclusion.lines[:1]]
        return replace(conclusion, badges=[], headlines=headlines)

    def _remove_executed_notebook(self) -> None:
        """The stored one shows the conclusion that has just been replaced."""
        for path in self.run.path.glob(f"notebooks/*_{self.stage}.ipynb"):
            if path.stem.partition("_")[2] == self.stage:
                path.unlink()


@contextlib.contextmanager
def for_command(settings: Profile, stage: str, words: list[str], **facts: object) -> Iterator[Lab]:
    """A lab on a new run of one stage, which the report shows like any other."""
    run = Run.create(settings, command=shlex.join(["dsv4lab", *words]), **facts)
    lab = Lab(run, settings, stage)
    lab.results.begin()
    try:
        yield lab
    except BaseException as error:
        lab.results.fail(error)
        raise
