"""What makes a stored negative case count again."""

from types import SimpleNamespace

from helpers import lab_on

from dsv4lab.base import files
from dsv4lab.experiments import negative
from dsv4lab.experiments.negative.stage import NegativeCase

LONG = "negative_cases.long={provoke: long_prompt, expect: prompt_too_long}"


def test_a_new_setting_does_not_change_the_id_of_a_case(serve, monkeypatch):
    class LaterCase(NegativeCase):
        patience: int = 3

    lab = lab_on(serve(limit=64), LONG, stage="negative_cases")
    later = LaterCase(provoke="long_prompt", expect="prompt_too_long")
    monkeypatch.setattr(negative, "NegativeCase", SimpleNamespace(every=lambda _: {"long": later}))
    case = negative.provoke(lab, "long")
    settings = {"provoke": "long_prompt", "expect": "prompt_too_long", "about": "", "set": {}}
    settings |= {"tokens": None, "depth": 0.0}
    assert case["id"] == files.digest("case", "long", settings, lab.backend.identity.answers)
    assert case["result"] == "failed as expected"


def test_a_declared_case_that_was_not_provoked_is_not_judged(serve):
    other = "negative_cases.other={provoke: long_decode, expect: not_generating}"
    lab = lab_on(serve(limit=64), LONG, other, stage="negative_cases")
    assert negative.conclude([negative.provoke(lab, "long")]).verdict == "not judged"
    assert "declared" not in lab.run.records.of("case")[0]
