"""Gives DSpark's drafts random noise of their own."""

import ast

from dsv4lab.files import Json
from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches.catalogue import calls, constants, keywords, names, only
from dsv4lab.profile.schema import speculation

FILE = "vllm/v1/worker/gpu/spec_decode/dspark/speculator.py"
GUMBEL = "vllm/v1/worker/gpu/sample/gumbel.py"
CONFIG = "vllm/config/speculative.py"
SHARED_KEY = "sample_pos[:, i] - 1"
OWN_KEY = f"{SHARED_KEY} + 2 ** 30"  # a position that no request reaches


def _samples_drafts(flags: Json) -> bool:
    """Without a method, vLLM works one out from the draft model, and that may be DSpark."""
    config = speculation(flags)
    sampled = config.get("draft_sample_method") == "probabilistic"
    return sampled and config.get("method") in ("dspark", None)


def _key(source: Source) -> ast.expr:
    sample = source.find(FILE, "DSparkSpeculator._sample_sequential")
    draw = only(calls(sample, "gumbel_sample"), "draw of a draft token")
    return only(draw.args[4:5], "position among its arguments")


def check(source: Source, context: Context) -> Finding:
    if not context.launched_with(_samples_drafts):
        return Finding("not_applicable", "The profile does not sample drafts with DSpark.")
    if not source.exists(FILE) and "dspark" not in constants(source.tree(CONFIG)):
        return Finding("not_applicable", "This version has no DSpark.")
    drafting = [ast.unparse(value) for value in keywords(source.tree(FILE), "is_drafting")]
    if set(drafting) == {"True"} and "_DRAFT_NOISE_SALT" in names(source.tree(GUMBEL)):
        return Finding("fixed_upstream", "The sampler salts the noise of drafts.")
    key = ast.unparse(_key(source))
    if key == OWN_KEY:
        return PATCHED
    if key != SHARED_KEY:
        raise Unrecognised(f"the draft's noise is keyed on {key}")
    source.require(GUMBEL, "gumbel_sample", "b565df5ec249")
    return Finding("needed", "A draft and its replacement are drawn with the same noise.")


def edit(source: Source) -> None:
    source.replace(FILE, _key(source), OWN_KEY)


ABOUT = About(
    symptom="Sampled text drifts from the model's distribution when drafts are rejected.",
    applies="vLLM 0.26.0 with DSpark and draft_sample_method probabilistic.",
    risk="A given seed yields other text than before.",
    evidence="Behaviour tested, with vLLM's sampler, in Triton's interpreter and on an H200.",
    files=(FILE, "vllm/v1/worker/gpu/spec_decode/utils.py"),
)
