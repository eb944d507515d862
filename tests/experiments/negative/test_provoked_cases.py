"""Negative cases, with real restarts of the fake engine."""

from dsv4lab.experiments import negative


def test_negative_cases_are_provoked_and_one_that_does_not_fail_says_so(lab_for):
    lab = lab_for(
        "negative_cases.kv={provoke: launch, expect: kv_budget}",
        "negative_cases.kv.set={engine.env.FAKE_FAULT: exit}",
        "negative_cases.long={provoke: long_prompt, expect: prompt_too_long}",
        "negative_cases.miss={provoke: needle, tokens: 6K, expect: wrong_answer}",
        "negative_cases.fine={provoke: needle, tokens: 1K, expect: wrong_answer}",
    )
    cases = {case["name"]: case for case in negative.run(lab)}
    assert list(cases) == ["long", "miss", "fine", "kv"]
    assert [name for name, case in cases.items() if case["result"] != "failed as expected"] == [
        "fine"
    ]
    assert cases["kv"]["settings"] == {"engine.env.FAKE_FAULT": "exit"}
    assert "3.25 GiB" in cases["kv"]["excerpt"][-1]
    assert negative.conclude(list(cases.values())).warnings[0].startswith("fine did not fail")
