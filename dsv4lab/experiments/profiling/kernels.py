"""The tryout of the fast kernels, which notebook 09b makes after its traces.

experiments/fast_kernels may have been removed. Only this file names it, and does without it.
"""

import importlib.util
from typing import TYPE_CHECKING

from dsv4lab.conclusion import Conclusion
from dsv4lab.lab import Lab

if TYPE_CHECKING:
    from dsv4lab.patches.tryouts import Tryout


def try_fast_kernels(lab: Lab) -> "Tryout | None":
    """Try the kernels and show how each did. None where they are left out."""
    if not importlib.util.find_spec("dsv4lab.experiments.fast_kernels"):
        print("The kernels are not tried. The experiment fast_kernels is not installed.")
        return None
    from dsv4lab.experiments import fast_kernels

    tryout = fast_kernels.examine(lab)
    lab.table("trial", "Trial of the Triton kernels", fast_kernels.table(tryout))
    return tryout


def conclude(tryout: "Tryout") -> Conclusion:
    """The tryout's part of the stage's conclusion."""
    from dsv4lab.experiments import fast_kernels

    conclusion = fast_kernels.conclude(tryout)
    conclusion.facts = {"kernels": conclusion.facts}
    return conclusion
