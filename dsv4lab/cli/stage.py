"""Running one stage from a command, with no notebook. It is stored as a run like any other."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dsv4lab import display
from dsv4lab.base.files import Json
from dsv4lab.conclusion import Conclusion

if TYPE_CHECKING:
    from dsv4lab.lab import Lab
    from dsv4lab.profile import Profile

Url = Annotated[str, Option(help="The server, with or without /v1.")]
ModelName = Annotated[str | None, Option(help="By default, the first that /v1/models lists.")]
Timeout = Annotated[str, Option(help="For one request, such as 90 or 10min.")]
Style = Annotated[str, Option(help="chat or completion.")]
WEAK_HELP = "The model is a small stand-in, which may ramble or evade a question."
Weak = Annotated[bool, Option("--stand-in", help=WEAK_HELP)]


def external(
    name: str, url: str, model: str | None, timeout: str, thinking: bool, weak: bool, sections: Json
) -> Profile:
    """The profile of a command that asks someone else's server."""
    from dsv4lab import profile

    settings = {
        "name": name,
        "model": {"served_name": model, "stand_in": weak},
        "engine": {"kind": "external", "url": url},
        "requests": {"timeout_s": timeout, "thinking": thinking},
    }
    return profile.change(profile.from_json(settings, f"dsv4lab {name}"), sections)


def run(
    loaded: Profile,
    stage: str,
    work: Callable[[Lab], Conclusion],
    check_limit: Callable[[int | None], None] = lambda max_model_len: None,
) -> Json:
    """Do the work in a new run, and return the keys that every such command answers.

    A mistake is reported before the run is made. For that, `check_limit` gets the max-model-len of
    someone else's server.
    """
    from dsv4lab.client.endpoint import connect
    from dsv4lab.lab import for_command
    from dsv4lab.server import launcher

    facts = {}
    if launcher.of(loaded).starts_server:
        _require_an_engine(loaded)
        facts["only"] = [stage]
    else:
        url = str(loaded.engine.url)
        server = connect(url, loaded.model.served_name, timeout_s=loaded.requests.timeout_s)
        check_limit(server.max_model_len)
    with for_command(loaded, stage, sys.argv[1:], **facts) as lab:
        stored = lab.evidence.settle(work(lab))
    print(*display.conclusion_lines(stored), sep="\n")
    print(f"Stored in {lab.run.path}")
    answer = {"ok": stored["passed"], "verdict": stored["verdict"], "run": str(lab.run.path)}
    if model := lab.run.read().get("served_model"):
        answer["model"] = model
    return answer


def _require_an_engine(loaded: Profile) -> None:
    from dsv4lab import pipeline
    from dsv4lab.server import engines, launcher

    pipeline.validate([loaded])
    if launcher.of(loaded).is_on_this_machine:
        engines.require(loaded.engine)
