"""The nightly with this defect is on no index, so vLLM 0.27.1 is given the defect back."""

import json

import harness
import pytest
import wheels

from dsv4lab import patches
from dsv4lab.base import files
from dsv4lab.patches import PATCHED, Context, Source, catalogue
from dsv4lab.patches.catalogue import causal_verify
from dsv4lab.patches.catalogue.causal_verify import FILE


def with_the_defect():
    found = patches.install_at(wheels.vllm("0.27.1"))
    source = Source(found.roots)
    lengths = catalogue.assignment(source.find(FILE, "AiterMLAImpl.forward_mqa"), "row_len")
    source.replace(FILE, lengths, "row_len = per_req_len[row_req]")
    source.write(FILE, source.text(FILE).replace("int(row_len.min())", "int(per_req_len.min())"))
    return source, Context(found.version, "gfx942")


def outcome(source, folder):
    files.write(folder / FILE, source.text(FILE))
    trees = json.dumps({"nightly": str(folder)})
    (found,) = harness.outcomes(
        "draft_rows", wheels.unpacked("triton==3.6.0"), TREES=trees
    ).values()
    return found


def test_the_edit_is_known_again_and_corrects_the_shortest_length():
    source, context = with_the_defect()
    assert causal_verify.check(source, context).status == "needed"
    causal_verify.edit(source)
    assert causal_verify.check(source, context) == PATCHED
    assert "per_req_len.min()" not in source.text(FILE)


@pytest.mark.slow
def test_stock_fails_and_patched_passes(tmp_path):
    source, _ = with_the_defect()
    assert "AssertionError: [[5, 9, 2, 7, 4], [5, 9, 2, 7, 4]," in outcome(source, tmp_path / "a")
    causal_verify.edit(source)
    assert outcome(source, tmp_path / "b") is None
