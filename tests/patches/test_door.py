"""server/patching answers without loading the patches where a profile has no vLLM."""

import subprocess
import sys

import pytest

from dsv4lab.server import patching
from dsv4lab.server.patching import lookups, overlays, surveys

ASK_AND_LIST_MODULES = """
import sys
from dsv4lab import profile
from dsv4lab.server import patching

loaded = profile.load(sys.argv[1])
assert patching.with_kernels(loaded) is loaded
survey = patching.plan(loaded)
assert survey is None and patching.known_defects(loaded) == []
patching.content(survey), patching.variables(survey, {}), patching.image_version(None)
print(*sys.modules)
"""


@pytest.mark.parametrize(
    ("name", "unloaded"),
    [("endpoint", {"dsv4lab.patches", "dsv4lab.server.engines"}), ("mini", {"dsv4lab.patches"})],
)
def test_a_profile_with_no_vllm_loads_no_patches(name, unloaded):
    argv = [sys.executable, "-c", ASK_AND_LIST_MODULES, name]
    assert unloaded.isdisjoint(subprocess.check_output(argv, text=True).split())


def test_each_part_of_the_door_is_reached_through_it():
    for part in (lookups, overlays, surveys):
        for name in part.__all__:
            assert getattr(patching, name) is getattr(part, name)
    assert not hasattr(patching, "no_such_function")
