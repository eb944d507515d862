"""Gives the layers that have only a sliding window plain RoPE. YaRN is for the compressed ones.

vLLM reports the defect in vllm-project/vllm#54815.
"""

import ast

from dsv4lab.patches import PATCHED, About, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import MODEL, Known, assignments, calls, nodes, only, statements

# Where each release builds a layer's rotary embedding, the latest first.
BUILDERS = (
    Known(f"{MODEL}/common/rope.py", "build_deepseek_v4_rope"),
    Known(f"{MODEL}/amd/model.py", "DeepseekV4Attention.__init__"),
    Known("vllm/model_executor/models/deepseek_v4.py", "DeepseekV4Attention.__init__"),
)
FILES = tuple(builder.path for builder in BUILDERS)
COMPRESSED = ("compress_ratio > 1", "self.compress_ratio > 1")
FACTOR = "rope_parameters['factor']"
# The type stays YaRN's, since only that class rotates the last channels and keeps float32.
PLAIN = """
if not ({compressed}) and rope_parameters["rope_type"] != "default":
    # YaRN with a factor of 1 is plain RoPE. All layers share the dict, so change a copy.
    rope_parameters = dict(rope_parameters)
    rope_parameters["original_max_position_embeddings"] *= rope_parameters["factor"]
    rope_parameters["factor"] = 1
"""


def _builder(source: Source) -> Known:
    return BUILDERS[FILES.index(source.first(*FILES))]


def _is_compressed(builder: ast.AST) -> str:
    """The test by which the code chooses a compressed layer's theta."""
    theta = shared.assignment(builder, "rope_parameters['rope_theta']").value
    test = ast.unparse(theta.test) if isinstance(theta, ast.IfExp) else None
    if test not in COMPRESSED:
        raise Unrecognised("the way that a layer's kind chooses its RoPE is not known")
    return test


def _is_mended(builder: ast.AST, compressed: str) -> bool:
    """Whether the layers that are not compressed get a factor of 1."""
    for branch in nodes(builder, ast.If, lambda node: shared.says(node.test, compressed)):
        if any(statements(line, f"{FACTOR} = 1.0") for line in branch.orelse):
            return True
    return False


def check(source: Source, context: Context) -> Finding:
    builder = _builder(source).find(source)
    compressed = _is_compressed(builder)
    if statements(builder, PLAIN.format(compressed=compressed)):
        return PATCHED
    if _is_mended(builder, compressed):
        return Finding("fixed_upstream", "The layers with only a window have plain RoPE.")
    call = only(calls(builder, "get_rope"), "call of get_rope")
    passed = [ast.unparse(value) for value in shared.keywords(call, "rope_parameters")]
    given = [ast.unparse(line.value) for line in assignments(builder, "rope_parameters")]
    if passed != ["rope_parameters"] or given != ["config.rope_parameters"]:
        raise Unrecognised("the layers' RoPE parameters come from somewhere else")
    if assignments(builder, FACTOR):
        raise Unrecognised("YaRN's factor is set in a way that is not known")
    return Finding("needed", "The layers with only a window get YaRN, and should have plain RoPE.")


def edit(source: Source) -> None:
    known = _builder(source)
    builder = known.find(source)
    plain = PLAIN.format(compressed=_is_compressed(builder))
    source.insert(known.path, shared.statement(builder, "get_rope"), plain)


ABOUT = About(
    symptom="Answers drift from the model's: its first layers turn their slow channels too little.",
    applies="vLLM 0.20 to 0.29, on any AMD GPU.",
    risk="Low. The compressed layers keep their YaRN.",
    evidence="Behaviour tested, on a CPU: vLLM's own tables of angles, against the formulas. "
    "Passed the canary in emulation, on vLLM 0.20.1 and 0.28.0.",
    files=FILES,
    known_in=">=0.20,<0.30",
)
