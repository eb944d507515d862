"""What is known of the MI300X study's overlay pack. A file is known by the start of its SHA-256."""

from typing import NamedTuple

from dsv4lab.conclusion import Sentence, say

FORK = "github.com/Vercantez/deepseek-v4-flash-mi300x"

# The pack's fixes that our checks do not recognise, as they are written in another way than ours.
# For each patch: the files that hold the fix.
MENDS = {
    "deterministic_topk": {"vllm/v1/attention/ops/rocm_aiter_mla_sparse.py": "9bce3d3c64ae28a8"},
    "draft_noise": {
        "vllm/v1/worker/gpu/spec_decode/dspark/speculator.py": "3f36d1eef4e0fc7c",
        "vllm/v1/worker/gpu/spec_decode/utils.py": "6c20b989a10bf613",
    },
    "indexer_fnuz_writer": {
        "vllm/models/deepseek_v4/common/ops/fused_compress_quant_cache.py": "37aae1f2b05c734d",
    },
}


class FirstRelease(NamedTuple):
    """A file that has a defect in the pack's first release, which the fork mends."""

    checksum: str
    mended_checksum: str
    commit: str  # the fork's
    defect: Sentence


# By the file that is replaced.
DEFECTS = {
    "vllm/model_executor/layers/fused_moe/experts/gpt_oss_triton_kernels_moe.py": FirstRelease(
        checksum="ed41727ed8ff7fab",
        mended_checksum="c4c70b9962d09516",
        commit="6391290",
        defect=say("its fused SiLU omits the model's swiglu_limit, which can give junk output"),
    ),
    "aiter/ops/triton/gluon/pa_mqa_logits.py": FirstRelease(
        checksum="36bc2dc1d5b92baa",
        mended_checksum="c6b0d8323e0c69a4",
        commit="d392991",
        defect=say(
            "its 64-bit offsets miss the pipeline that production selects, so caches past 2 GiB "
            "are misread"
        ),
    ),
    "vllm/v1/attention/ops/rocm_aiter_mla_sparse.py": FirstRelease(
        checksum="a62e38ed00994674",
        mended_checksum="9bce3d3c64ae28a8",
        commit="224006f",
        defect=say(
            "its prefill top-k ignores each row's bounds, so it can select another request's "
            "entries"
        ),
    ),
}
