"""A lab's figure as image files, each with a line that says what it was measured on."""

from typing import TYPE_CHECKING, Any

from dsv4lab.base import pictures
from dsv4lab.server import provenance

if TYPE_CHECKING:
    from dsv4lab.lab import Lab

PREFIXES = {"en": "", "zh": "zh."}  # of a file's suffix, by language


def images(lab: "Lab", figure: Any) -> dict[str, bytes]:
    """The figure's files by their suffix: png, svg, zh.png and zh.svg."""
    scrub = lab.run.scrubber()
    source = provenance.source(lab.run, lab.stage, lab.profile)
    files = {}
    for language, prefix in PREFIXES.items():
        for suffix, image in pictures.captioned(figure, source, language, scrub).items():
            files[prefix + suffix] = image
    return files
