"""The sections of an article's draft, in the order of the DSW study."""

from typing import NamedTuple

from dsv4lab.conclusion import Sentence, say


class Section(NamedTuple):
    """One section. It holds each stage whose `Presentation` names it.

    `before` and `after` are names, as an article writes them, that stand around those stages.
    """

    title: Sentence
    hint: Sentence  # a comment for the author
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


ENVIRONMENT = Section(
    say("Environment"), say("Say why you chose this machine and this model."), before=("facts",)
)
PROBLEMS = Section(
    say("Problems"),
    say("Tell what went wrong first, and how you found the cause."),
    before=("notes.problems", "patches.patches[status=needed].id,reason", "failures"),
)
PATCHES = Section(say("Patches"), say("Explain any patch of your own."), after=("notes.patches",))
LAUNCH = Section(say("Launch"), say("Point out the flags that matter."))
CORRECTNESS = Section(
    say("Correctness"),
    say("Say which lengths you need, and whether they pass."),
    after=("notes.correctness",),
)
SWEEP = Section(say("Sweep"), say("Say which value you chose, and what it costs."))
NEGATIVE_CASES = Section(
    say("Negative cases"), say("Add the dead ends that would cost a reader time.")
)
BOTTLENECKS = Section(
    say("Bottlenecks"),
    say("Say what you would try next."),
    after=("bottlenecks", "notes.bottlenecks"),
)
REPRODUCTION = Section(
    say("How to reproduce"),
    say("Link to your bundle, which `dsv4lab bundle RUN` writes."),
    before=("command", "notes.reproduce"),
)

SECTIONS = (
    ENVIRONMENT,
    PROBLEMS,
    PATCHES,
    LAUNCH,
    CORRECTNESS,
    SWEEP,
    NEGATIVE_CASES,
    BOTTLENECKS,
    REPRODUCTION,
)
OF_OWN_STAGES = SWEEP  # where the user's stages stand
