"""Gives DSpark's drafts random noise of their own."""

import ast
import re

from dsv4lab.base.files import Json
from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches.catalogue import calls, has_dspark, keywords, names, nodes, only, says
from dsv4lab.profile.flags import speculation

FILE = "vllm/v1/worker/gpu/spec_decode/dspark/speculator.py"
GUMBEL = "vllm/v1/worker/gpu/sample/gumbel.py"
DRAFTER = "vllm/models/deepseek_v4/amd/dspark.py"
ID_MAP = "draft_id_to_target_id"
SHARED_KEY = r"sample_pos(\[.*\])? - 1"
APART = " + 2 ** 30"  # a position that no request reaches


def _samples_drafts(flags: Json) -> bool:
    """Whether the flags may sample drafts with DSpark. vLLM may choose it if no method is set."""
    config = speculation(flags)
    sampled = config.get("draft_sample_method") == "probabilistic"
    return sampled and config.get("method") in ("dspark", None)


def _key(source: Source) -> ast.expr:
    sample = source.find(FILE, "DSparkSpeculator")
    draw = only(calls(sample, "gumbel_sample"), "draw of a draft token")
    return only(draw.args[4:5], "position among its arguments")


def check(source: Source, context: Context) -> Finding:
    if not context.launched_with(_samples_drafts):
        return Finding("not_applicable", "The profile does not sample drafts with DSpark.")
    if not has_dspark(source):
        return Finding("not_applicable", "This version has no DSpark for ROCm.")
    drafting = [ast.unparse(value) for value in keywords(source.tree(FILE), "is_drafting")]
    if set(drafting) == {"True"} and "_DRAFT_NOISE_SALT" in names(source.tree(GUMBEL)):
        return Finding("fixed_upstream", "The sampler salts the noise of drafts.")
    key = ast.unparse(_key(source))
    if key.endswith(APART):
        return PATCHED
    if not re.fullmatch(SHARED_KEY, key):
        raise Unrecognised(f"the draft's noise is keyed on {key}")
    if not says(source.tree(GUMBEL), "tl.randint(seed, pos)"):
        raise Unrecognised("the sampler's noise does not depend on the seed and position alone")
    return Finding("needed", "A draft and its replacement are drawn with the same noise.")


def edit(source: Source) -> None:
    source.replace(FILE, _key(source), ast.unparse(_key(source)) + APART)
    # In vLLM 0.26 and 0.27 only NVIDIA's drafter has this attribute, which sampling reads.
    if source.exists(DRAFTER) and ID_MAP not in names(source.tree(DRAFTER)):
        reads = nodes(source.tree(FILE), ast.Attribute, lambda node: node.attr == ID_MAP)
        for read in reversed(reads):
            source.replace(FILE, read, f'getattr({ast.unparse(read.value)}, "{ID_MAP}", None)')


ABOUT = About(
    symptom="Sampled text drifts from the model's distribution when drafts are rejected. On "
    f"0.26 and 0.27 the drafter does not load, for want of {ID_MAP}.",
    applies="vLLM 0.26 to 0.28, with DSpark and draft_sample_method probabilistic.",
    risk="A given seed yields other text than before.",
    evidence="Behaviour tested, with vLLM's sampler, in Triton's interpreter and on an H200.",
    files=(FILE, "vllm/v1/worker/gpu/spec_decode/utils.py"),
    known_in=">=0.26,<0.29",
)
