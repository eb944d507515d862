"""AITER's tables of tuned FP8 matrix kernels, from patches.gemm_tables or an overlay pack."""

from dsv4lab.patches import About, Context, Finding, Source


def check(source: Source, context: Context) -> Finding:
    return Finding("optional", "For speed only. AITER uses default kernels for untuned shapes.")


ABOUT = About(
    symptom="FP8 linear layers are slow, and AITER logs shapes that it has no tuning for.",
    applies="Any version with AITER, on a GPU with as many compute units as the tables name.",
    risk="A table's kernel numbers hold only for the AITER that it was tuned with.",
    evidence="Not tested: there is no source to check, and a gain shows only on the GPU.",
    files=("*.csv",),
    affects_answers=False,
)
