"""Shrinks the tiles of AITER's indexer kernels to fit gfx942's 64 KiB of shared memory."""

import ast
from typing import NamedTuple

from dsv4lab.patches import PATCHED, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import SPARSE_OPS, Backport, constants, names, nodes, only

# In the order that vLLM looks for them.
PREFILL = ("aiter/ops/triton/fp8_mqa_logits.py", "aiter/ops/triton/attention/fp8_mqa_logits.py")
DECODE = ("aiter/ops/triton/pa_mqa_logits.py", "aiter/ops/triton/attention/pa_mqa_logits.py")
TILE = 64


class Setting(NamedTuple):
    """A number in one of AITER's files, and the most that it may be."""

    path: str
    value: ast.expr
    limit: int


def _number(value: ast.expr) -> int:
    if isinstance(value, ast.Constant) and isinstance(value.value, int):
        return value.value
    raise Unrecognised(f"{ast.unparse(value)} is not a plain number")


def _passed(function: ast.AST, keyword: str) -> ast.expr:
    """An argument of the Triton launch, or what is assigned to it when it is a local variable."""
    staged = nodes(function, ast.Call, lambda call: "num_stages" in [k.arg for k in call.keywords])
    launch = only(staged, "launch with num_stages")  # a Gluon launch may follow, for other GPUs
    value = only(shared.keywords(launch, keyword), keyword)
    if not isinstance(value, ast.Name):
        return value
    before = [a for a in shared.assignments(function, value.id) if a.lineno < launch.lineno]
    return only(before, f"value of {value.id}").value


def _prefill(source: Source) -> list[Setting]:
    path = source.first(*PREFILL)
    function = source.find(path, "fp8_mqa_logits")
    tiles = [ast.unparse(node.value) for node in shared.assignments(function, "block_kv")]
    if "gfx942" in constants(function) and str(TILE) in tiles:  # AITER chooses by architecture
        return []
    return [
        Setting(path, _passed(function, "BLOCK_KV"), TILE),
        Setting(path, _passed(function, "num_stages"), 1),
    ]


def _decode(source: Source) -> Setting:
    """The default of the decode kernel's ChunkK, which vLLM does not set."""
    path = source.first(*DECODE)
    function = source.find(path, "deepgemm_fp8_paged_mqa_logits_stage1")
    signature = only(nodes(function, ast.arguments), "signature")
    defaults = zip(reversed(signature.args), reversed(signature.defaults), strict=False)
    chunk = only([value for arg, value in defaults if arg.arg == "ChunkK"], "ChunkK")
    return Setting(path, chunk, TILE)


def _too_large(source: Source) -> list[Setting]:
    settings = [*_prefill(source), _decode(source)]
    return [setting for setting in settings if _number(setting.value) > setting.limit]


def check(source: Source, context: Context) -> Finding:
    if context.gpu != "gfx942":
        return Finding("not_applicable", "The tiles are too large only for gfx942.")
    if "_ON_GFX942" in names(source.find(SPARSE_OPS, "rocm_fp8_mqa_logits")):
        return Finding("fixed_upstream", "vLLM calls another kernel on gfx942.")
    if "aiter" not in source.roots:
        return Finding("review", "The tile sizes are AITER's, and its source was not found.")
    if _too_large(source):
        return Finding("needed", "AITER's tiles can outgrow gfx942's 64 KiB of shared memory.")
    return PATCHED


def edit(source: Source) -> None:
    while settings := _too_large(source):  # each edit makes the other nodes stale
        path, value, limit = settings[0]
        source.replace(path, value, str(limit))


ABOUT = Backport(
    symptom="The indexer's first launch fails: Triton is out of resources, in shared memory.",
    applies="vLLM up to 0.23 on gfx942, where AITER's source is recognised.",
    risk="Smaller tiles may be slower. They change no result.",
    evidence="Applies to AITER's source, and has not run. The overflow was not reproduced.",
    files=(*PREFILL, *DECODE),
    affects_answers=False,
)
