"""The canary's choice of blocks, in vLLM's own allocator: stock, then patched."""

import pytest
import wheels
from harness import outcomes

from dsv4lab import patches
from dsv4lab.patches import building, sources


@pytest.mark.slow
def test_only_a_request_that_asks_is_placed(tmp_path):
    stock = wheels.vllm("0.28.0")
    before = outcomes("placed_blocks", stock)
    assert "AssertionError: [1, 2, 3]" in before["a_request_lies_where_it_asked"]
    assert before["other_requests_are_left_to_vllm"] is None
    survey = sources.survey(patches.install_at(stock), None, enable=["block_placement"])
    after = outcomes("placed_blocks", building.build(survey, tmp_path / "overlay").path)
    assert list(after.values()) == [None] * 3, after
