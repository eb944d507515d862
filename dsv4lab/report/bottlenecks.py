"""What is likely to be slow, going by the settings, in a run that did not measure it."""

from collections.abc import Iterator

from dsv4lab.conclusion import Sentence, say
from dsv4lab.profile.flags import speculation
from dsv4lab.report import presentation, reproduction
from dsv4lab.runs import Run
from dsv4lab.runs.results import Results
from dsv4lab.server import engines, launcher, patching, provenance


def likely(run: Run) -> Iterator[Sentence]:
    """A sentence for each setting or patch that is known to cost time."""
    is_ours = launcher.of(run.profile).starts_server
    if not is_ours or not provenance.facts(run)["asked"] or _were_measured(run):
        return
    built = Results(run, reproduction.PATCHES_STAGE).fact("built") or ()
    if patching.FAST_KERNELS not in built:  # they take the place of most fallbacks
        for id in built:
            if kernel := patching.slowed_kernel(id):
                yield say(
                    "The patch {id} runs this in plain torch: {kernel}.", id=id, kernel=kernel
                )
    flags = run.profile.engine.flags
    if flags.get("enforce-eager"):
        yield say(
            "Eager mode: no graphs are captured, so every step pays Python's launch overhead."
        )
    if engines.is_vllm(run.profile) and not speculation(flags):
        yield say("No speculative decoding.")


def _were_measured(run: Run) -> bool:
    measuring = [each.stage for each in presentation.every() if each.measures_bottlenecks]
    return any(Results(run, stage).read()["conclusion"] for stage in measuring)
