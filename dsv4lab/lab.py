"""The one object of a notebook: it asks a server, stores the answers, and keeps what is shown."""

import contextlib
import copy
import json
import shlex
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, Self, cast

from dsv4lab import display, files, pictures, privacy, profile, verdicts
from dsv4lab.client import form
from dsv4lab.client.endpoint import Endpoint, Unanswered
from dsv4lab.client.reply import is_final
from dsv4lab.conclusion import Conclusion, as_sentence, clip, say
from dsv4lab.errors import BadInput, Failed, NotJudged
from dsv4lab.files import Json
from dsv4lab.frames import Frame, Rows, to_json
from dsv4lab.profile import Profile, Settings
from dsv4lab.records import UNANSWERED, Ask
from dsv4lab.results import Results
from dsv4lab.runs import Run
from dsv4lab.server import provenance, registry
from dsv4lab.server.lifecycle import Server

SCRATCH = "scratch"  # the stage of a lab that names none
Observer = Callable[[Any, bool], None]  # gets each finished request, and whether it was reused
SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "tool_choice"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "response_format"),
)


class Lab:
    """A profile at work on one stage of a run. `dsv4lab.open` makes one."""

    def __init__(
        self, run: Run, profile: Profile, stage: str = SCRATCH, keep_server: bool = False
    ) -> None:
        self.run, self.profile, self.stage = run, profile, stage
        self.results = Results(run, stage)
        self.backend = Server(run, profile, stage, keep_server)
        self.labels: Json = {"stage": stage}  # stored with each request, and part of its id
        self.observer: Observer | None = None

    def __repr__(self) -> str:
        return f"<Lab: the stage {self.stage} of the run {self.run.name}>"

    @property
    def settings(self) -> Json:
        """This stage's own section of the profile."""
        key = f"experiments.{self.stage}" if self.results.optional else self.stage
        return dict(profile.value(self.profile, key) or {})

    @property
    def strength(self) -> form.Model:
        """What may be expected of the model. Its name has no say.

        It is weak only if the profile says so, or if the server is one of ours with a stand-in.
        """
        served_by = {} if self.profile.launches else self.run.read().get("served_by", {})
        return "weak" if self.profile.model.stand_in or served_by.get("stand_in") else "strong"

    def at(self, settings: Settings, *, planned: bool = False) -> Self:
        """This lab under other settings, with the same run and stage.

        `planned` says that a failure is wanted, so no preflight prevents it.
        """
        other = copy.copy(self)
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
        other = copy.copy(self)
        other.labels, other.observer = self.labels | (labels or {}), observe or self.observer
        other.backend = replace(self.backend, fresh=fresh, verbose=not other.observer)
        return other

    # The server

    @property
    def endpoint(self) -> Endpoint:
        """The server's API. Asking for it starts the server, if need be."""
        return self.backend.endpoint()

    def server(self, fresh: bool = False) -> registry.RunningServer:
        """The running server that matches the profile, or a new one."""
        return self.backend.start(fresh)

    def release(self) -> None:
        """Stop the run's servers, unless another run uses them."""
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
        **columns: Any,
    ) -> Ask:
        """Ask one question, as text or as messages, and return its record.

        Sampling settings such as `temperature` are sent, and decoding is greedy without them. Any
        other keyword becomes a column. The same call is answered from the run, so to sample again
        add a column such as `repeat=1`.
        """
        asked, columns = to_json(messages or prompt), to_json(columns)
        if not asked or (messages and prompt) or style not in ("chat", "completion"):
            raise BadInput("Give either a prompt or messages, in the style chat or completion.")
        for name in columns.keys() - SAMPLING:
            if name in ("run", "profile", *Ask.__annotations__, *self.labels):
                raise BadInput(f"Every record has a column '{name}'. Choose another name.")
            for near in get_close_matches(name, (*SAMPLING, "max_tokens", "logprobs"), 1, 0.8):
                warnings.warn(f"{name} is a column, and is not sent. Is it {near}?", stacklevel=2)
        body = {name: columns[name] for name in SAMPLING if columns.get(name) is not None}
        body |= {"tools": tools} if tools else {}
        if logprobs and style == "chat":
            body |= {"logprobs": True, "top_logprobs": int(logprobs)}
        elif logprobs:
            body |= {"logprobs": int(logprobs)}
        body = to_json(body | {"max_tokens": max_tokens} | (extra_body or {}))

        def request(endpoint: Endpoint) -> Json:
            endpoint = endpoint if thinking is None else replace(endpoint, thinking=thinking)
            reply = endpoint.ask(asked, body["max_tokens"], style, extra_body=body)
            whole = {"answer": reply.text, "reasoning": reply.reasoning}
            calls = {"tool_calls": reply.tool_calls} if tools else {}
            scores = {"logprobs": reply.logprobs} if logprobs else {}
            return reply.record("done") | whole | calls | scores

        text = asked if isinstance(asked, str) else json.dumps(asked, ensure_ascii=False)
        question = columns | {"prompt": text[-4000:], "max_tokens": body["max_tokens"]}
        question |= {"request": files.digest(asked, body, style, thinking)}
        return cast(Ask, self.measure("ask", question, request))

    def measure(
        self,
        kind: str,
        question: Json,
        request: Callable[[Endpoint], Json],
        *,
        line: Callable[[Any], str | None] | None = None,
        prepare: Callable[[], object] | None = None,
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
            if (record := self.stored(kind, question)) and (not valid or valid(record)):
                return self.observe(record, reused=True)
            self.results.touch()
            while True:
                if prepare:
                    prepare()
                endpoint = self.endpoint
                try:
                    record = self._store(kind, id, endpoint, question | request(endpoint))
                except Unanswered as error:  # a token count that the request needed
                    lost = self._store("counting", f"counting for {id}", endpoint, error.record)
                    if not self.backend.recover(lost):
                        raise
                    continue
                self.observe(record, reused=False)
                if line and not self.observer and (said := line(record)):
                    print(said)
                failed = record["outcome"] in UNANSWERED
                if not (failed and recover and self.backend.recover(record)):
                    return record

    def stored(self, kind: str, question: Json) -> Any:
        """The last attempt at a question. None if there is none, or it deserves another."""
        last = next(reversed(self.run.records.with_id(self._id(kind, question))), None)
        if last and last["outcome"] == "timeout":
            waited_as_long = last["seconds"] >= 0.99 * self.profile.requests.timeout_s
            return last if waited_as_long and not self.backend.was_lost_after(last) else None
        return last if last and is_final(last) else None

    def answers(self, kind: str, question_of: Callable[[Any], Json]) -> list[Any]:
        """All that this server has answered in this stage, also when it was run before.

        `question_of` says how a record's question would be put now. One that differs is left out.
        """
        records = self.run.records.last_attempts(kind, self.stage)
        labelled = [record for record in records if self.labels.items() <= record.items()]
        return [r for r in labelled if r["id"] == self._id(kind, question_of(r))]

    def count(self, prompt: str, style: str = "chat") -> int:
        """A prompt's tokens. Counts are stored, since without /tokenize each costs a prefill."""
        id = files.digest("count", self.backend.identity.tokenizer, style, prompt)
        if not self.run.records.with_id(id):
            tokens = self.endpoint.count(prompt, style)
            self.run.records.add({"kind": "count", "id": id, "tokens": tokens})
        return int(self.run.records.with_id(id)[-1]["tokens"])

    def observe(self, record: Any, reused: bool) -> Any:
        """Tell the user and the observer of a finished request, and return it."""
        if reused and self.results.shown and not self.results.reused:
            print(f'Reusing results stored in {self.run.name}. Set run to "new" to ask again.')
        self.results.reused += reused
        if self.observer:
            self.observer(record, reused)
        return record

    def _id(self, kind: str, question: Json) -> str:
        return files.digest(kind, self.backend.identity.answers, self.labels, question)

    def _store(self, kind: str, id: str, endpoint: Endpoint, facts: Json) -> Any:
        head = {"kind": kind, "id": id, "attempt": len(self.run.records.with_id(id)) + 1}
        return self.backend.store(head | {"start": endpoint.start} | self.labels | facts)

    # Results

    def frame(self, kind: str | None = None) -> Frame:
        """This stage's requests, one a row. A setting that `at` varied is a column."""
        return self.run.frame(kind, self.stage)

    def table(self, name: str, title: str, rows: Rows, folded: bool = False) -> None:
        """Show a DataFrame or a list of dicts, and keep it for the report."""
        self.results.add_rows("table", name, title, rows, folded=folded)

    def trials(self, name: str, title: str, rows: Rows, by: str) -> None:
        """Show needle trials, which the report lays out by length and by the column `by`."""
        self.results.add_rows("trials", name, title, rows, by=by)

    def text(self, name: str, title: str, text: str, folded: bool = False) -> None:
        """Show plain text, and keep it for the report."""
        text = privacy.mask(text)
        self.results.add("text", name, title, {"txt": text} if text else {}, folded=folded)
        if text and self.results.shown:
            display.text(title, text, folded)

    def figure(self, name: str, title: str, figure: Any) -> None:
        """Show a Figure, an Axes or a seaborn grid, and keep it for the report. None is left out.

        A line under the picture says what it was measured on, and so travels with a download.
        It is drawn in English and in Chinese.
        """
        scrub, saved = self.run.scrubber(), {}
        source = provenance.source(self.run, self.stage, self.profile)
        for code, mark in () if figure is None else (("en", ""), ("zh", "zh.")):
            for kind, image in pictures.captioned(figure, source, code, scrub).items():
                saved[mark + kind] = image
        self.results.add("figure", name, title, saved)
        if saved and self.results.shown:
            display.figure(name, title, saved["png"])

    def conclude(self, conclusion: Conclusion | str, passed: bool = True) -> None:
        """End the stage. What it has shown replaces the stage's earlier results.

        A conclusion that did not pass is stored first, and then raised.
        """
        if isinstance(conclusion, str):
            conclusion = Conclusion([as_sentence(conclusion)])
            asked = self.run.records.last_attempts(stage=self.stage)
            if errors := [r["error"] for r in asked if r.get("outcome") in UNANSWERED]:
                text = "Requests with no answer: {count}. The first: {error}"
                conclusion.warnings.append(say(text, count=len(errors), error=clip(errors[0], 300)))
        if not isinstance(conclusion, Conclusion):
            raise BadInput(f"A conclusion is a sentence, not {repr(conclusion)[:80]}.")
        conclusion = replace(conclusion, passed=conclusion.passed and bool(passed))
        if self.results.optional:  # on the run's card it has its own line, and is no gate
            topic, first = self.stage.replace("_", " "), conclusion.lines[:1]
            conclusion.badges, conclusion.headlines = [], [(topic, as_sentence(s)) for s in first]
        display.conclusion(self.results.conclude(conclusion))
        if self.results.reused:
            print(f"Stored results reused: {self.results.reused}.")
        if not self.run.runner():  # a runner has the next stage's notebook, and server, to mind
            for stale in self.run.path.glob(f"notebooks/*_{self.stage}.ipynb"):
                if stale.stem.partition("_")[2] == self.stage:
                    stale.unlink()
            self.backend.leave()
        said = " ".join([*conclusion.lines, *conclusion.gaps()])
        if conclusion.verdict == verdicts.FAILED:
            raise Failed(said)
        if conclusion.verdict == verdicts.NOT_JUDGED:
            raise NotJudged(said)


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
