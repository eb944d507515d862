"""Removes four small things from vLLM 0.20's DeepSeek-V4 that work only on CUDA."""

import ast
import re

from dsv4lab.patches import PATCHED, Context, Finding, Source, Unrecognised
from dsv4lab.patches import catalogue as shared
from dsv4lab.patches.catalogue import LAYER, STEP, WRAPPER, Backport, Known, names, nodes, only

PLATFORM = "vllm/platforms/rocm.py"
METHOD = "deepseek_v4_fp8"
GEMM = Known("vllm/model_executor/layers/utils.py", "cublas_gemm_bf16_bf16_fp32")
LAUNCHERS = {
    "vllm/model_executor/layers/deepseek_compressor.py": "DeepseekCompressor.forward",
    f"{shared.V4_OPS}/fused_inv_rope_fp8_quant.py": "_fused_inv_rope_fp8_quant_kernel_impl",
}
STREAM_USERS = (
    Known(LAYER, f"{WRAPPER}.attn_gemm_parallel_execute", "self.aux_stream_list[:3]"),
    Known(LAYER, STEP.name, "self.aux_stream_list[0]"),
)
IN_FLOAT32 = "return torch.nn.functional.linear(x.float(), weight.float())"
ONE_STREAM = """
# None means the current stream. Others are reported to hang on ROCm.
self.aux_stream_list = [None] * 3
"""


def _methods(source: Source) -> list[ast.Constant]:
    fields = [n for n in source.find(PLATFORM, "RocmPlatform").body if isinstance(n, ast.AnnAssign)]
    listed = [field for field in fields if "supported_quantization" in names(field.target)]
    return nodes(only(listed, "list of quantization methods"), ast.Constant)


def _pdl_options(source: Source, path: str) -> list[ast.keyword]:
    return nodes(source.find(path, LAUNCHERS[path]), ast.keyword, lambda k: k.arg == "launch_pdl")


def check(source: Source, context: Context) -> Finding:
    allowed = any(method.value == METHOD for method in _methods(source))
    if shared.rocm_path(source, "rocm_sparse_attn_prefill"):
        if not allowed:
            raise Unrecognised(f"RocmPlatform does not list {METHOD}")
        return Finding("fixed_upstream", f"ROCm accepts {METHOD}, and has a path of its own.")
    options = any(_pdl_options(source, path) for path in LAUNCHERS)
    if allowed and not options and ast.unparse(GEMM.find(source).body[-1]) == IN_FLOAT32:
        return PATCHED
    shared.recognise(source, *STREAM_USERS)
    return Finding(
        "needed",
        f"ROCm refuses {METHOD}, and the layer uses cuBLAS, a launch option that Triton has only "
        "for NVIDIA, and extra streams.",
    )


def edit(source: Source) -> None:
    if not any(method.value == METHOD for method in _methods(source)):
        fp8 = only([method for method in _methods(source) if method.value == "fp8"], "fp8 method")
        source.replace(PLATFORM, fp8, f'"fp8",\n"{METHOD}"')
    gemm = shared.statement(GEMM.find(source), "router_gemm_bf16_fp32")
    source.replace(GEMM.path, gemm, IN_FLOAT32)
    for path in LAUNCHERS:
        for option in reversed(_pdl_options(source, path)):
            line = source.text(path).split("\n")[option.lineno - 1]
            rest, num_removed = re.subn(r"launch_pdl=False,?", "", line)
            if not num_removed:
                raise Unrecognised(f"{path} sets launch_pdl in an unknown way")
            remaining_lines = [rest] if rest.strip() else []
            source.splice(path, option.lineno - 1, option.lineno, *remaining_lines)
    setup = source.find(LAYER, f"{WRAPPER}.__init__")
    streams = nodes(setup, ast.Assign, lambda a: "aux_stream_list" in names(a.targets[0]))
    source.replace(LAYER, only(streams, "list of streams"), ONE_STREAM)


ABOUT = Backport(
    symptom=f"Start-up fails with '{METHOD} quantization is currently not supported in rocm', "
    "then on router_gemm_bf16_fp32, then with 'Keyword argument launch_pdl was specified but "
    "unrecognised'. The layer's extra streams may hang.",
    risk="The layer's projections no longer overlap.",
    evidence="Behaviour tested, on a CPU, and the layer's Triton kernels compile for gfx942 with "
    "Triton 3.6. The hang is known only from a comment in vLLM 0.26.0. Passed the canary in "
    "emulation, on vLLM 0.20.1.",
    files=(PLATFORM, GEMM.path, LAYER, *LAUNCHERS),
    slows="the compressor's bfloat16 GEMM",
    affects_answers=False,
)
