"""Weighs what a log shows, and picks the root cause out of the errors that followed from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from dsv4lab.base.files import Json
from dsv4lab.tools.diagnosis import kinds, scanning
from dsv4lab.tools.diagnosis.kinds import KINDS, TRAITS
from dsv4lab.tools.diagnosis.scanning import FACTS, PHASES, Event
from dsv4lab.tools.diagnosis.tracebacks import Raised

KEPT_ERRORS = 16


@dataclass
class Suspect:
    """A known message, or else an error, and where in the log it stood."""

    order: int
    phase: str
    message: Event | None = None
    error: Raised | None = None

    @cached_property
    def kind(self) -> str:
        if self.error:
            known = scanning.kind_in(f"{self.error.type}: {self.error.message}\n{self.error.more}")
            return known or kinds.kind_of(self.error, self.phase)
        return self.message.role if self.message else "unknown"

    @property
    def rank(self) -> int:
        return KINDS[self.kind].rank


@dataclass
class Stretch:
    """What a log showed before a server became ready, or after it."""

    serving: bool = False
    marks: set[str] = field(default_factory=set)
    messages: dict[str, Suspect] = field(default_factory=dict)  # the first of each kind
    warnings: dict[str, Suspect] = field(default_factory=dict)
    death: Suspect | None = None  # the first line that says that the engine died
    before: list[Suspect] = field(default_factory=list)  # the last errors before that line
    after: list[Suspect] = field(default_factory=list)  # the first errors after it

    def note(self, seen: Suspect) -> None:
        stopped = "stopping" in self.marks  # a clean stop may log a dead engine after its own lines
        if message := seen.message:
            if message.role in KINDS:
                (self.warnings if message.quiet else self.messages).setdefault(message.role, seen)
            elif message.role in ("stopping", "refusal"):
                self.marks.add(message.role)
            elif not (stopped or message.quiet):
                self.marks.add(message.role)
                if message.role == "wrapper":
                    self.death = self.death or seen
        elif (error := seen.error) and not (stopped or error.is_echo):
            if error.level == "WARNING":
                self.marks.add("survived")
            elif error.type == "killed":
                self.death = self.death or seen
            elif self.death:
                self.after = [*self.after, seen][:KEPT_ERRORS]
            elif not self.serving or error.is_native or TRAITS["in_engine"].fits(error):
                self.before = [*self.before, seen][-KEPT_ERRORS:]

    @property
    def errors(self) -> list[Suspect]:
        """The errors that may be the cause, the likeliest first."""
        # Native code ends its process with no further word. Python's last error is the fatal one.
        last = self.before[-1].phase if self.before else ""
        native = [s for s in self.before if s.error and s.error.is_native and s.phase == last]
        found = [s for s in (*native, *self.after, *reversed(self.before)) if s.kind != "none"]
        return sorted(found, key=lambda s: (s.rank > 1, s.error and s.error.is_second_hand))

    @property
    def failed(self) -> bool:
        if self.messages or self.death or any(s.error and s.error.is_native for s in self.before):
            return True
        cut_short = "traceback" in self.marks and not (self.before or "survived" in self.marks)
        return bool(self.errors or cut_short) and not (self.serving or "refusal" in self.marks)

    @property
    def is_explained_by_a_wait(self) -> bool:
        """Whether it ends in a launch that stands still or was interrupted, or in a timeout.

        Healthy workers wait for each other's builds too, so a wait alone is no failure.
        """
        if not self.failed:
            return not self.serving
        cause = self.cause()
        if cause is None:
            return self.death is None
        return cause.rank > 1

    def cause(self) -> Suspect | None:
        message = min(self.messages.values(), key=lambda s: (s.rank, s.order), default=None)
        error = next(iter(self.errors), None)
        if not (message and error):
            # A warning explains a failure only when nothing else does.
            warned = [s for s in self.warnings.values() if s.phase == "serving" or not self.serving]
            return message or error or min(warned, key=lambda s: s.rank, default=None)
        if message.rank > 1:  # a timeout or a lost connection, which mostly follows from an error
            tells_more = error.order < message.order or error.kind not in ("engine_bug", "unknown")
            return error if error.rank < message.rank and tells_more else message
        # A message was harmless if the launch went on to a later phase, and failed there.
        ended_in = (self.death or error).phase
        survived = message.order < error.order and ended_in not in (message.phase, "serving")
        told = error.error and not (error.error.is_native or error.rank > 1)
        return error if survived and told and message.rank else message


@dataclass
class Reading:
    """All that one log showed. `failure` is the stretch that holds its latest failure, if any."""

    failure: Stretch | None = None
    figures: Json = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    facts: set[str] = field(default_factory=set)
    phase: str = ""


def read(blocks: Iterable[str], serving: bool = False) -> Reading:
    """Read a log. An error before a successful start does not count, unless it is an alarm."""
    found, stretch = Reading(), Stretch(serving)
    alarm: Suspect | None = None  # the first error that no healthy log has
    slip: Suspect | None = None  # the first bug that failed a request, and left the server up
    waiting: Suspect | None = None  # a wait for AITER's lock, with no progress after it
    for order, event in enumerate(scanning.scan(blocks)):
        if isinstance(event, Raised):
            seen = Suspect(order, found.phase, error=event)
            stretch.note(seen)
            if not alarm and event.alarms:
                alarm = seen
            up = stretch.serving and "stopping" not in stretch.marks and event.level != "WARNING"
            if not slip and up and TRAITS["slip"].fits(event):
                slip = seen
        elif event.role == "versions":
            found.versions |= event.figures
        elif event.role == "milestone":
            found.figures |= event.figures
        elif event.role in FACTS:
            found.facts.add(event.role)
        elif event.role == "build_lock":
            waiting = Suspect(order, found.phase, event)
        elif event.role == "built":
            waiting = None
        elif event.role in PHASES:
            found.phase = event.role
            waiting = None
        elif event.role == "ready":
            waiting = None
            found.failure = stretch if stretch.death else found.failure
            found.phase, stretch = "serving", Stretch(serving=True, warnings=stretch.warnings)
        else:
            stretch.note(Suspect(order, found.phase, event))
    if stretch.failed:
        found.failure = stretch
    if waiting and stretch.is_explained_by_a_wait:
        found.failure = Stretch(messages={waiting.kind: waiting})
    explained = found.failure and (found.failure.messages or found.failure.errors)
    if alarm and not explained:
        found.failure = Stretch(before=[alarm])
    elif slip and not found.failure:
        found.failure = Stretch(before=[slip])
    return found
