"""The known defects that change answers and that an overlay leaves in place, each with its cure.

The preflight refuses a launch that has one.
"""

from dataclasses import dataclass

from dsv4lab.conclusion import Sentence, say
from dsv4lab.patches import Finding


@dataclass(frozen=True)
class Defect:
    """A defect that changes answers. Its sentence says what it is, and what cures it."""

    sentence: Sentence
    chosen: bool = False  # the user's own patches.skip or patches.files leaves it in


def _defect(what: Sentence, cure: Sentence, chosen: bool = False) -> Defect:
    return Defect(say("KNOWN WRONG ANSWERS: {what} {cure}", what=what, cure=cure), chosen)


def skipped(ids: list[str]) -> Defect:
    what = say("patches.skip leaves out the needed fixes {ids}.", ids=", ".join(ids))
    return _defect(what, say("Take them out of patches.skip."), chosen=True)


def undone(ids: list[str]) -> Defect:
    what = say("Your patches.files undo the needed fixes {ids}.", ids=", ".join(ids))
    cure = say("Start again from a copy that `dsv4lab patch edit` makes, which has them.")
    return _defect(what, cure, chosen=True)


def in_image(ids: list[str]) -> Defect:
    cure = say("Copy its packages out, and name the folder in patches.vllm_dir.")
    return _defect(
        say(
            "The image needs the fixes {ids}, which cannot be built without its source.",
            ids=", ".join(ids),
        ),
        cure,
    )


def not_built(id: str, finding: Finding) -> Defect:
    what = say("The needed fix {id} is not built. {reason}", id=id, reason=finding.reason)
    cure = say("Use a release of vLLM as it was published, or mend it in patches.files.")
    return _defect(what, cure)


def in_pack(file: str, defect: Sentence, commit: str, fork: str) -> Defect:
    cure = say("Take that file from commit {commit} of {fork}.", commit=commit, fork=fork)
    return _defect(
        say("The pack's {file} is its first release: {defect}.", file=file, defect=defect),
        cure,
    )
