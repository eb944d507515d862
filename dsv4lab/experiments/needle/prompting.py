"""A trial's prompt, made from the profile's settings and measured in the server's own tokens."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from dsv4lab.client import prompts
from dsv4lab.conclusion import tokens_label
from dsv4lab.errors import BadInput
from dsv4lab.experiments.needle.stage import NeedleSettings
from dsv4lab.experiments.needle.wording import SHIPPED, Trial, Wording
from dsv4lab.lab import Lab


def prompt(lab: Lab, trial: Trial, wording: Wording = SHIPPED, heading: str | None = None) -> str:
    """The text that the model gets in this trial. `heading` replaces its first few tokens."""
    settings = NeedleSettings.of(lab.profile)
    _check_trial(trial, settings.max_tokens, lab.backend.max_model_len)

    task = task_of(lab, trial, wording)
    if heading:
        task = replace(task, heading=heading)
    # The shipped tasks of one repeat differ only in digits, so one count of tokens serves them all.
    counted_task = task_of(lab, Trial(0, 0, trial.repeat)) if wording == SHIPPED else task

    filler, _ = filler_of(settings, seed_of(lab))
    return prompts.build(
        task,
        filler,
        count=partial(lab.count, style=settings.style),
        tokens=trial.tokens,
        depth=trial.depth,
        ceiling=fitting(lab, trial.tokens, settings.max_tokens),
        like=counted_task,
    )


def task_of(lab: Lab, trial: Trial, wording: Wording = SHIPPED) -> prompts.Task:
    """What the trial hides and asks: its needles, its question and its passkeys."""
    settings = NeedleSettings.of(lab.profile)
    shipped_task = prompts.draw_task(
        settings.task,
        settings.language,
        settings.style,
        seed=seed_of(lab),
        tokens=trial.tokens,
        depth=trial.depth,
        repeat=trial.repeat,
    )
    return wording.applied(shipped_task, trial)


def filler_of(settings: NeedleSettings, seed: int) -> tuple[prompts.Filler, str]:
    """The text around the needle, and a name for it that changes when the user's text does."""
    if settings.text is None:
        return prompts.generated_filler(settings.language, seed), "generated"
    path = Path(settings.text)
    modified_ns = path.stat().st_mtime_ns if path.exists() else 0
    return prompts.own_filler(path, modified_ns)


def seed_of(lab: Lab) -> int:
    """The seed of the passkeys and the filler: the profile's, or else the run's."""
    seed = NeedleSettings.of(lab.profile).seed
    return lab.run.seed if seed is None else seed


def fitting(lab: Lab, tokens: int, max_tokens: int) -> int:
    """A prompt's length, shortened if the server's limit would leave no room for the answer."""
    limit = lab.backend.max_model_len
    return min(tokens, limit - max_tokens) if limit else tokens


def check_lengths(lengths: list[int], limit: int | None) -> None:
    """Refuse lengths that are over the server's limit, if that is known."""
    if not lengths:
        raise BadInput("No needle lengths are set. Give some, such as 2K,8K.")
    if limit and max(lengths) > limit:
        raise BadInput(
            f"A prompt of {tokens_label(max(lengths))} tokens is over this server's limit "
            f"of {limit:,}. Shorten the lengths, or raise max-model-len."
        )


def _check_trial(trial: Trial, max_tokens: int, limit: int | None) -> None:
    if not 0 <= trial.depth <= 1:
        raise BadInput(f"A needle's depth lies between 0 and 1, and {trial.depth} does not.")
    check_lengths([trial.tokens], limit)
    if limit and limit - max_tokens < trial.tokens // 2:
        raise BadInput(f"needle.max_tokens leaves no room for a prompt within {limit:,} tokens.")
