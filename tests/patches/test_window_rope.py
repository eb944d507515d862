"""RoPE on the layers that have only a window: stock, then patched."""

import pytest
import wheels
from harness import outcomes, patched


def run(tree):
    return outcomes("window_angles", tree, wheels.unpacked("gguf==0.17.1"))


@pytest.mark.parametrize("version", ["0.20.1", "0.26.0"])
@pytest.mark.slow
def test_only_the_window_layers_change(version):
    stock = run(wheels.vllm(version))
    assert "the angles differ" in stock["window_layers_have_plain_rope"]
    assert stock["compressed_layers_have_yarn"] is None
    assert set(run(patched(version)).values()) == {None}
