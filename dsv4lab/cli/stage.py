"""What the commands share that run one stage without its notebook, and store it as a run."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from dsv4lab import display, profile
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion
from dsv4lab.lab import Lab, for_command
from dsv4lab.profile import Profile

Url = Annotated[str, Option(help="The server, with or without /v1.")]
ModelName = Annotated[str | None, Option(help="By default, the first that /v1/models lists.")]
Timeout = Annotated[str, Option(help="For one request, such as 90 or 10min.")]
Style = Annotated[str, Option(help="chat or completion.")]
WEAK_HELP = "The model is a small stand-in, which may ramble or evade a question."
Weak = Annotated[bool, Option("--stand-in", help=WEAK_HELP)]


@contextlib.contextmanager
def lab_for(loaded: Profile, stage: str, **facts: object) -> Iterator[Lab]:
    with for_command(loaded, stage, sys.argv[1:], **facts) as lab:
        yield lab
    print(f"Stored in {lab.run.path}")


def conclude(lab: Lab, conclusion: Conclusion) -> Json:
    """Store and print the conclusion, and return the keys that every such command answers."""
    stored = lab.evidence.settle(conclusion)
    print(*display.conclusion_lines(stored), sep="\n")
    answer = {"ok": stored["passed"], "verdict": stored["verdict"], "run": str(lab.run.path)}
    if model := lab.run.read().get("served_model"):
        answer["model"] = model
    return answer


def external(
    name: str, url: str, model: str | None, timeout: str, thinking: bool, weak: bool
) -> Profile:
    """The profile of a command that asks someone else's server."""
    settings = {
        "name": name,
        "model": {"served_name": model, "stand_in": weak},
        "engine": {"kind": "external", "url": url},
        "requests": {"timeout_s": timeout, "thinking": thinking},
    }
    return profile.from_json(settings, f"dsv4lab {name}")
