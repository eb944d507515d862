"""Which judges are asked, from the user's options or else from what BAD is."""

import contextlib
import hashlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from dsv4lab import experiments
from dsv4lab import profile as profiles
from dsv4lab.base import files, privacy
from dsv4lab.conclusion import lengths_label
from dsv4lab.errors import BadInput, suggest
from dsv4lab.experiments.bisect import judges, own_judges
from dsv4lab.experiments.bisect.ends import End
from dsv4lab.experiments.bisect.judges import Judge
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.profile import Profile
from dsv4lab.profile.families import V4
from dsv4lab.runs.results import Results
from dsv4lab.server import known_model

EXPERIMENTS = {"canary": "canary", "needle": "needle", "audit": "audit", "fingerprint": "accuracy"}
DEFAULT_LENGTHS = (2048, 8192)  # of needles, where BAD plans none
SHORTEST_NEEDLE = 128
MOST_HASHED_BYTES = 8 << 20
# Judges that share a server. The first is asked in every start. If it finds nothing in BAD's first
# start, the others are asked there once.
Panel = list[Judge]


@dataclass(frozen=True)
class Choice:
    """The user's options."""

    judge: str | None = None
    replay: Path | None = None
    command: str | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.judge, self.replay, self.command)) > 1:
            raise BadInput("Give only one of --judge, --replay and --command.")
        if self.command is not None and not self.command.strip():
            raise BadInput("--command is empty.")
        if self.judge is None:
            return
        if self.judge not in EXPERIMENTS:
            hint = suggest(self.judge, EXPERIMENTS)
            raise BadInput(f"--judge is one of {', '.join(EXPERIMENTS)}.{hint}")
        if EXPERIMENTS[self.judge] not in experiments.every():
            raise BadInput(f"The experiment {EXPERIMENTS[self.judge]} is not installed.")

    def words(self) -> list[str]:
        """The options as a command takes them."""
        return [
            word
            for name, value in vars(self).items()
            if value
            for word in (f"--{name}", str(value))
        ]

    def digest(self) -> str:
        """A name for the judge. It changes when a file that the judge reads is edited."""
        paths = [self.replay] if self.replay else []
        with contextlib.suppress(ValueError):  # the shell reports an open quote
            paths += map(files.expand, shlex.split(self.command or ""))
        contents = [
            hashlib.sha256(path.read_bytes()).hexdigest() for path in filter(_is_small, paths)
        ]
        place = Path.cwd() if self.command else None
        return files.digest(self.judge, privacy.redact(self.command), place, contents)


def _is_small(path: Path) -> bool:
    # Path's own test raises on a word that is too long for a name.
    return os.path.isfile(path) and path.stat().st_size <= MOST_HASHED_BYTES  # noqa: PTH113


def panels(choice: Choice, bad: End) -> list[Panel]:
    """The judges, in the order in which they are tried until one finds BAD wrong and GOOD right."""
    if choice.command:
        return [[own_judges.Command(choice.command)]]
    if choice.replay:
        return [[own_judges.Replay(choice.replay)]]
    if choice.judge == "canary":
        if reason := _why_no_canary(bad.profile):
            raise BadInput(reason)
        return [[judges.Canary()]]
    if choice.judge == "fingerprint":
        return [[judges.Fingerprint()]]
    if choice.judge:
        return [[judges.Audit() if choice.judge == "audit" else judges.Needles()]]

    stored = _audits_request(bad)
    with_weights: Panel = [own_judges.Replay(stored) if stored else judges.Needles()]
    if "audit" in experiments.every():
        with_weights.append(judges.Audit())
    if _suits_the_canary(bad.profile):
        return [[judges.Canary(only_answers=True)], with_weights]
    return [with_weights]


def digest(choice: Choice, chosen: list[Panel]) -> str:
    """A name for these judges, with the requests that a run's audit gave them."""
    every = [judge for panel in chosen for judge in panel]
    requests = [judge.stored for judge in every if isinstance(judge, own_judges.Replay)]
    return files.digest(choice.digest(), [judge.name for judge in every], requests)


def _why_no_canary(profile: Profile) -> str | None:
    enabled = profiles.change(profile, {"canary.enabled": True})
    return experiments.every()["canary"].skip_reason(enabled)


def _suits_the_canary(profile: Profile) -> bool:
    if "canary" not in experiments.every() or _why_no_canary(profile):
        return False
    return bool(profiles.value(profile, "canary.enabled")) or known_model.family(profile) == V4


def _audits_request(bad: End) -> Path | None:
    """The request that shows the first finding of a run's audit."""
    if not bad.run:
        return None
    findings = Results(bad.run, "audit").fact("findings") or ()
    names = [Path(finding["request"]).name for finding in findings if finding.get("request")]
    paths = [bad.run.path / "audit" / name for name in names]
    return next((path for path in paths if path.is_file()), None)


def with_needles(choice: Choice, bad: Profile, good: Profile) -> Profile:
    """BAD with needles that both ends have room for, so that every mixture gets the same ones."""
    limit = min((end.engine.max_model_len or 1 << 30) for end in (good, bad))
    if choice not in (Choice(), Choice("needle")) or limit < SHORTEST_NEEDLE:
        return bad
    planned = NeedleSettings.of(bad).lengths
    lengths = sorted({min(length, limit) for length in planned or DEFAULT_LENGTHS})
    if planned and lengths != planned:
        print(
            f"To fit both ends, the needles have {lengths_label(lengths)} tokens. If the fault "
            "needs longer ones, give both ends the same max-model-len."
        )
    return profiles.change(bad, {"needle.lengths": lengths})
