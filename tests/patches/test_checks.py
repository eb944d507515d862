"""What the checks of the MoE, kernel and serving patches make of flags and of altered source."""

import ast
import runpy
from dataclasses import replace
from typing import NamedTuple

import pytest
import wheels

from dsv4lab import patches
from dsv4lab.base import overlay
from dsv4lab.patches import (
    PATCHED,
    Context,
    Source,
    Unrecognised,
    catalogue,
    sources,
    status,
)

PREFILL = """
def fp8_mqa_logits(launch):
    tile = 128
    return launch(BLOCK_KV=tile, num_warps=4, num_stages=2)
"""
DECODE = """
def deepgemm_fp8_paged_mqa_logits_stage1(cache, ChunkQ=64, ChunkK: int = 256, waves=2):
    return ChunkQ, ChunkK, waves
"""
DSPARK = {"method": "dspark", "draft_sample_method": "probabilistic"}


class Release(NamedTuple):
    source: Source
    context: Context


def stock(version, flags=None, gpu="gfx942", **roots):
    found = patches.install_at(wheels.vllm(version))
    return Release(Source(found.roots | roots), Context(found.version, gpu, flags))


def check(id, release):
    return catalogue.patches()[id].check(*release)


def altered(id, version, old, new):
    """A release in which the first of this patch's files that holds `old` says `new` instead."""
    changed = stock(version)
    source = changed.source
    files = (*catalogue.patches()[id].files, "vllm/v1/attention/ops/rocm_aiter_mla_sparse.py")
    path = next(path for path in files if source.exists(path) and old in source.text(path))
    source.write(path, source.text(path).replace(old, new))
    return changed


def with_aiter(version, folder, files):
    for name, text in files.items():
        (folder / "ops/triton" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "ops/triton" / name).write_text(text)
    return stock(version, aiter=folder)


@pytest.mark.parametrize(
    ("id", "version"),
    [
        *((id, "0.20.1") for id in ("mhc_fallback", "mxfp4_unfused", "e8m0_scales")),
        *((id, "0.26.0") for id in ("indexer_fnuz_writer", "draft_noise", "kv_load_fence")),
        *((id, "0.35.0") for id in ("bitmatrix_mask", "deterministic_topk")),
        ("indexer_fnuz_writer", "0.35.0"),
        *(("window_rope", version) for version in ("0.20.1", "0.22.1", "0.26.0")),
        ("draft_lengths", "0.26.0"),
        *((id, "0.22.1") for id in ("mhc_fallback", "mla_cache_format", "indexer_fnuz_writer")),
    ],
)
def test_a_patch_knows_its_own_work(id, version):
    release = stock(version)
    assert check(id, release).status == "needed"
    catalogue.patches()[id].edit(release.source)
    assert check(id, release) == PATCHED


@pytest.mark.parametrize(
    ("id", "version", "old", "new"),
    [
        ("mhc_fallback", "0.20.1", "n_splits: int = 1", "norm_weight=None"),
        ("mxfp4_unfused", "0.20.1", "= config.moe_backend", "= config.backend"),
        ("e8m0_scales", "0.20.1", "exp_bits << 23", "exp_bits << 7"),
        ("bitmatrix_mask", "0.26.0", "pid_m * BLOCK_SIZE +", "pid_m * BLOCK_SIZE_PADDED +"),
        ("indexer_fnuz_writer", "0.26.0", "tl.float8e4nv", "tl.float8e5"),
        ("indexer_fnuz_writer", "0.35.0", "return compress_ratio == 4", "return False"),
        ("mla_cache_format", "0.22.1", "=current_platform.is_fp8_fnuz()", "=chosen"),
        ("indexer_fnuz_writer", "0.26.0", "Preshuffle=block_size > 1", "Preshuffle=False"),
        ("indexer_fnuz_writer", "0.26.0", "block_tile_size: int = 16", "block_tile_size: int = 8"),
        ("deterministic_topk", "0.26.0", "top_k_per_row_decode", "select_decode"),
        ("deterministic_topk", "0.26.0", "return topk_indices_buffer", "return None"),
        ("draft_noise", "0.26.0", "sample_pos[:, i] - 1", "noise_key(i)"),
        ("kv_load_fence", "0.26.0", "if self.gpu_to_cpu:", "if self.fenced:"),
        ("kv_load_fence", "0.35.0", "stream.wait_stream(", "stream.follow("),
        ("causal_verify", "0.26.0", "B = q.shape[0]", "B = mla_verify(attn_metadata)"),
        ("aiter_64bit_offsets", "0.26.0", "deepgemm_fp8_paged", "other_paged"),
        ("window_rope", "0.26.0", "= config.rope_parameters", "= parameters_of(compress_ratio)"),
        ("window_rope", "0.26.0", "if compress_ratio > 1", "if is_compressed"),
        ("draft_lengths", "0.26.0", "  context_lens,", "  context_lens[:, -1],"),
        ("sparse_prefill_tile", "0.26.0", "block_h = 16", "block_h = choose()"),
        ("fused_silu_routing", "0.26.0", "== MoEActivation.SWIGLUOAI", "in KNOWN"),
        ("ogs_tile_geometry", "0.26.0", "make_default_opt_flags_amd", "make_flags"),
    ],
)
def test_source_changed_in_an_unknown_way_is_not_recognised(id, version, old, new):
    with pytest.raises(Unrecognised):
        check(id, altered(id, version, old, new))


@pytest.mark.parametrize(
    ("id", "old", "new", "found"),
    [
        (
            "bitmatrix_mask",
            "mask = offs_global < nonzero_indx_size",
            "mask = (offs_local < BLOCK_SIZE) & (offs_global < nonzero_indx_size)",
            "fixed_upstream",
        ),
        ("bitmatrix_mask", "# valid range,", "# offs_local < BLOCK_SIZE", "needed"),
        ("sparse_prefill_tile", "block_h = 16", "block_h = 64", "fixed_upstream"),
        ("fused_silu_routing", "== MoEActivation.SWIGLUOAI", "== Kind.SILU", "fixed_upstream"),
        ("causal_verify", "B = q.shape[0]", "row_len = per_req_len[row_req]", "needed"),
        ("causal_verify", "B = q.shape[0]", "row_len = n + torch.arange(qlen)", "fixed_upstream"),
    ],
)
def test_source_changed_in_a_known_way(id, old, new, found):
    assert check(id, altered(id, "0.26.0", old, new)).status == found


class Busy(ast.NodeTransformer):
    """Edits every function in ways that change nothing: a new first line, and a decorator."""

    def visit_FunctionDef(self, node):
        self.generic_visit(node)
        node.body.insert(ast.get_docstring(node) is not None, ast.parse("calls = count(1)").body[0])
        node.decorator_list.append(ast.Name("traced"))
        return node


@pytest.mark.parametrize("version", ["0.20.1", "0.22.1", "0.26.0", "0.35.0"])
def test_unrelated_edits_nearby_change_no_status(version, tmp_path):
    found = patches.install_at(wheels.vllm(version))
    before = sources.survey(found, "gfx942")
    read = {path for patch in catalogue.patches().values() for path in patch.files}
    read |= {*before.files, catalogue.WRITERS, catalogue.READERS, catalogue.ROCM_LAYER}
    edited = {}
    for path in filter(Source(found.roots).exists, read):
        text = ast.unparse(
            ast.fix_missing_locations(Busy().visit(ast.parse(Source(found.roots).text(path))))
        )
        edited[path] = text.encode()
    overlay.build(tmp_path, overlay.listing(found.roots["vllm"], "vllm/"), edited)
    after = sources.survey(replace(found, roots={"vllm": tmp_path / "vllm"}), "gfx942")
    assert after.findings == before.findings and after.changed_by == before.changed_by


def test_a_review_that_can_affect_answers_points_to_the_canary(tmp_path):
    def doubts(install):
        found = sources.survey(install, "gfx942")
        reviewed = [id for id, finding in found.findings.items() if finding.status == "review"]
        return reviewed, status.conclude(found).lines[0]

    found = patches.install_at(wheels.vllm("0.26.0"))
    rewritten = {"vllm/models/deepseek_v4/common/rope.py": b"rewritten = True\n"}
    overlay.build(tmp_path, overlay.listing(found.roots["vllm"], "vllm/"), rewritten)
    reviewed, first = doubts(replace(found, roots={"vllm": tmp_path / "vllm"}))
    assert reviewed == ["window_rope"] and "MAY BE WRONG" in first and "canary" in first
    reviewed, first = doubts(patches.install_at(wheels.vllm("0.20.1")))  # it lacks AITER's source
    assert reviewed == ["mqa_tile_size"] and "MAY BE WRONG" not in first


@pytest.mark.parametrize(
    ("id", "flags", "needed"),
    [
        ("mxfp4_unfused", {}, True),
        ("mxfp4_unfused", {"moe-backend": "triton_unfused"}, True),
        ("mxfp4_unfused", {"moe-backend": "aiter"}, False),
        ("kv_load_fence", {"kv-offloading-size": 96}, True),
        ("kv_load_fence", {"kv-transfer-config": {"kv_connector": "OffloadingConnector"}}, True),
        ("kv_load_fence", {"kv-offloading-size": None}, False),
        ("draft_lengths", {"speculative-config": {"method": "mtp"}}, True),
        ("draft_lengths", {"speculative-config.num-speculative-tokens": 1}, True),
        ("draft_lengths", {"speculative-config": {"num_speculative_tokens": 7}}, False),
        ("draft_lengths", {}, False),
        ("draft_noise", {"speculative-config": DSPARK}, True),
        ("draft_noise", {"speculative-config": '{"draft_sample_method": "probabilistic"}'}, True),
        ("draft_noise", {"speculative-config.draft-sample-method": "probabilistic"}, True),
        ("draft_noise", {"speculative-config": {"method": "dspark"}}, False),
        ("draft_noise", {"speculative-config": DSPARK | {"method": "mtp"}}, False),
        ("draft_noise", {"speculative-config": "{"}, False),
    ],
)
def test_flags_decide(id, flags, needed):
    release = stock("0.26.0" if id.startswith("draft_") else "0.20.1", flags)
    assert check(id, release).status == ("needed" if needed else "not_applicable")


@pytest.mark.parametrize("version", ["0.26.0", "0.35.0"])
def test_a_profile_that_still_says_triton_is_told_the_flag(version):
    finding = check("mxfp4_unfused", stock(version, {"moe-backend": "triton"}))
    assert finding.status == "use_flag" and "Pass --moe-backend triton_unfused" in finding.reason


@pytest.mark.parametrize("id", ["mqa_tile_size", "indexer_fnuz_writer", "ogs_tile_geometry"])
def test_some_patches_are_for_gfx942_alone(id):
    assert check(id, stock("0.26.0", gpu="gfx950")).status == "not_applicable"


@pytest.mark.parametrize("folder", ["", "attention/"])
def test_aiters_tiles_are_made_smaller(folder, tmp_path):
    files = {f"{folder}fp8_mqa_logits.py": PREFILL, f"{folder}pa_mqa_logits.py": DECODE}
    release = with_aiter("0.20.1", tmp_path, files)
    assert check("mqa_tile_size", release).status == "needed"
    catalogue.patches()["mqa_tile_size"].edit(release.source)
    assert check("mqa_tile_size", release) == PATCHED
    (tmp_path / "edited.py").write_text("".join(release.source.edited.values()))
    edited = runpy.run_path(tmp_path / "edited.py")
    assert edited["fp8_mqa_logits"](dict) == {"BLOCK_KV": 64, "num_warps": 4, "num_stages": 1}
    assert edited["deepgemm_fp8_paged_mqa_logits_stage1"](None) == (64, 64, 2)


def test_aiters_launch_for_other_gpus_keeps_its_tile(tmp_path):
    both = PREFILL.replace("return launch", "yield launch") + (
        "    tile = 256\n    yield launch(BLOCK_KV=tile)\n"
    )
    release = with_aiter(
        "0.20.1", tmp_path, {"fp8_mqa_logits.py": both, "pa_mqa_logits.py": DECODE}
    )
    catalogue.patches()["mqa_tile_size"].edit(release.source)
    (tmp_path / "edited.py").write_text("".join(release.source.edited.values()))
    launches = runpy.run_path(tmp_path / "edited.py")["fp8_mqa_logits"](dict)
    assert [launch["BLOCK_KV"] for launch in launches] == [64, 256]


@pytest.mark.parametrize("tile", ["choose()", "128; tile = 256"])
def test_aiter_that_chooses_tiles_in_another_way_is_left_alone(tile, tmp_path):
    files = {"fp8_mqa_logits.py": PREFILL.replace("128", tile), "pa_mqa_logits.py": DECODE}
    with pytest.raises(Unrecognised):
        check("mqa_tile_size", with_aiter("0.20.1", tmp_path, files))
