import json
from collections import Counter

import pytest
import yaml
from helpers import lab_on
from jsonschema import Draft202012Validator

from dsv4lab import profile
from dsv4lab.client import tool_files
from dsv4lab.client.reply import Reply
from dsv4lab.experiments import tool_calls
from dsv4lab.experiments.tool_calls import cases, speculation
from dsv4lab.frames import to_rows
from dsv4lab.server import preflight

LOCKER = cases.own("two_turn")[0]


def call(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"index": 0, "id": "c1", "function": {"name": name, "arguments": text}}


def right_answer(case):
    """The first value that each argument may have."""

    def first(value):
        if isinstance(value, dict):
            return {
                k: first(v[0] if isinstance(v, list) else v)
                for k, v in value.items()
                if v and v[0] != ""
            }
        return [first(item) for item in value] if isinstance(value, list) else value

    return [
        call(name, first(arguments)) for each in case.expected for name, arguments in each.items()
    ]


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (Reply(tool_calls=[call("get_locker_code", {"locker": 12})]), "pass"),
        (Reply(tool_calls=[call("get_locker_codes", {"locker": 12})]), "near_miss_name"),
        (Reply(tool_calls=[call("get_parcel_status", {"city": "a"})]), "wrong_tool"),
        (Reply(tool_calls=[call("get_locker_code", {"locker": 13})]), "wrong_arguments"),
        (Reply(tool_calls=[call("get_locker_code", {"locker": "12"})]), "invalid_arguments"),
        (Reply(tool_calls=[call("get_locker_code", {"locker": 12, "x": 1})]), "invalid_arguments"),
        (Reply(tool_calls=[call("get_locker_code", '{"locker": ')]), "invalid_arguments"),
        (
            Reply("</｜DSML｜invoke>", tool_calls=[call("get_locker_code", {"locker": 12})]),
            "leaked_markup",
        ),
        (Reply(tool_calls=[{"function": "get_locker_code"}]), "wrong_tool"),
        (Reply("I cannot know that."), "no_call"),
        (Reply("<tool_call>{", finish_reason="length"), "cut_off"),
        (Reply(failure="error", status=400, error="no parser"), "error"),
    ],
)
def test_each_way_of_going_wrong_is_told_apart(reply, outcome):
    assert cases.judge(reply, LOCKER)[0] == outcome


def test_every_case_has_valid_schemas_and_accepts_its_own_answer_alone():
    subset = cases.bfcl(90)
    assert set(Counter(case.name.rpartition("_")[0] for case in subset).values()) == {30}
    assert subset[:9] == cases.bfcl(9)
    for case in (*subset, *cases.own("agent"), *cases.own("two_turn")):
        for tool in case.tools:
            Draft202012Validator.check_schema(tool["function"]["parameters"])
        calls = right_answer(case)
        assert cases.judge(Reply(tool_calls=calls[::-1]), case) == ("pass", ""), case.name
        assert cases.judge(Reply(tool_calls=calls + calls[:1]), case)[0] != "pass"
        extra = call(
            calls[0]["function"]["name"],
            json.loads(calls[0]["function"]["arguments"]) | {"made_up": 1},
        )
        assert cases.judge(Reply(tool_calls=[extra, *calls[1:]]), case)[0] != "pass"


def agent(prompt):
    """Right on a short prompt, and a letter off on a long one."""
    for case in cases.own("two_turn"):
        if prompt.endswith(case.result):
            return f"It is {case.result}."
        if prompt.endswith(case.messages[0]["content"]):
            (made,) = right_answer(case)
            made["function"]["name"] += "s" * ("Unrelated notes" in prompt)
            return {"content": "", "tool_calls": [made]}
    return "Words."


def test_two_turns_in_every_condition(serve):
    server = serve(answer=agent)
    server.sees_tools = True
    wanted = ("suites=two_turn", "long_prompt_tokens=1K", "load_streams=2", "pass_mark=90%")
    lab = lab_on(server, *(f"tool_calls.{each}" for each in wanted))
    records = tool_calls.own_suites(lab)
    assert len(tool_calls.rates(records)) == 8
    assert {(r["padding_tokens"], r["outcome"], r["turns"]) for r in records} == {
        (0, "pass", 2),
        (1024, "near_miss_name", 1),
    }
    assert all(1000 < r["prompt_tokens"] < 1150 for r in records if r["padding_tokens"])
    assert any("top_p" in body for _, body in server.requests)
    conclusion = tool_calls.conclude(records, lab.profile)
    assert not conclusion.passed and "on a long prompt: 2 near_miss_name" in conclusion.warnings[0]


def test_tools_that_the_template_dropped_are_not_the_models_fault(serve):
    records = tool_calls.own_suites(lab_on(serve(), "tool_calls.suites=two_turn"))
    assert {record["outcome"] for record in records} == {"tools_dropped"}


def test_an_outcome_that_speculation_breaks_fails_the_stage(lab_for):
    drafting = "{engine.flags.speculative-config: {method: ngram}, model.overrides.index_topk: 8}"
    lab = lab_for(f"tool_calls.speculation_toggle={drafting}", "tool_calls.speculation_lengths=512")
    rows = to_rows(speculation.compare(lab))
    assert [(row["without"], row["with"]) for row in rows[:5]] == [("pass", "wrong")] * 4 + [
        ("pass", "pass")
    ]
    assert not speculation.conclude(rows).passed


def test_a_refused_call_fails_the_stage_with_its_http_status(serve):
    lab = lab_on(serve(answer=lambda prompt: {"status": 400}), "tool_calls.suites=two_turn")
    conclusion = tool_calls.conclude(tool_calls.own_suites(lab), lab.profile)
    assert not conclusion.passed and "The first: HTTP 400" in conclusion.lines[-1]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_result_in_unfinished_thinking_is_no_answer(serve, streamed):
    def answer(prompt):
        if prompt.endswith(LOCKER.result):
            return {"content": f"The tool said {LOCKER.result}, so", "finish": "length"}
        return agent(prompt)

    lab = lab_on(serve(answer=answer), "requests.thinking=true")
    assert tool_calls.ask(lab, LOCKER, tool_calls.Condition(streamed))["outcome"] == "cut_off"


OWN = """
tools:
  - type: function
    function:
      name: book
      parameters:
        type: object
        required: [city]
        properties:
          city: {type: string}
          nights: {type: integer}
          guests: {type: array, items: {type: object, properties: {names: {type: array}}}}
cases:
  - name: hotel
    before: [{role: system, content: Be brief.}]
    ask: Book two nights in Xi'an.
    call:
      name: book
      arguments: {city: {any_of: [Xi'an, 西安]}, nights: 2, guests: [{names: [A, B]}]}
    result: '{"booking": 4826, "total": "1,200"}'
    expect: 1,200
"""
BOOKED = {"city": "西安", "nights": 2, "guests": [{"names": ["A", "B"]}]}


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ({}, "pass"),
        ({"nights": "2"}, "invalid_arguments"),
        ({"city": "Lhasa"}, "wrong_arguments"),
        ({"guests": [{"names": "A"}]}, "invalid_arguments"),
        ({"guests": [{"names": ["A"]}]}, "wrong_arguments"),
    ],
)
def test_a_users_case_is_judged_by_its_schema_and_values(tmp_path, as_json, change, outcome):
    (path := tmp_path / "mine").write_text(json.dumps(yaml.safe_load(OWN)) if as_json else OWN)
    (case,) = cases.from_file(path)
    assert cases.judge(Reply(tool_calls=[call("book", BOOKED | change)]), case)[0] == outcome


def test_a_users_file_is_asked_and_an_edited_case_replaces_the_old_one(serve, tmp_path):
    def answer(prompt):
        booking = {"content": "", "tool_calls": [call("book", BOOKED)]}
        return "It costs 1200 yuan." if "4826" in prompt else booking

    server = serve(answer=answer)
    server.sees_tools = True
    (path := tmp_path / "mine.yaml").write_text(OWN)
    lab = lab_on(server, f"tool_calls.files={path}", stage="tool_calls")
    asked = tool_calls.measure(lab)[["suite", "case", "outcome", "turns"]]
    assert asked.to_numpy().tolist() == [["mine.yaml", "hotel", "pass", 2]] * 2
    assert server.requests[-1][1]["tools"][0]["function"]["parameters"]["required"] == ["city"]
    path.write_text(OWN.replace("nights: 2", "nights: 3"))
    assert list(tool_calls.measure(lab).outcome) == ["wrong_arguments"] * 2


def test_a_key_left_empty_in_a_users_file_counts_as_not_given(tmp_path):
    (path := tmp_path / "mine.yaml").write_text(
        "tools:\n- function:\n    name: now\n    description:\n    parameters:\n"
        "cases:\n- ask: What time is it?\n  before:\n  call: {name: now, arguments: }\n"
    )
    read = tool_files.read(path)
    assert (read.tools[0].description, read.tools[0].parameters) == ("", {"type": "object"})
    assert (read.cases[0].before, read.cases[0].calls[0].arguments) == ([], {})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("name: book\n      arg", "name: boook\n      arg", "Did you mean 'book'"),
        ("nights: 2", "nights: two", "hotel expects what book refuses: $.nights"),
        ("{type: integer}", "{type: int}", "book, at $.properties.nights.type"),
        ("{type: integer}", "{$ref: 'http://127.0.0.1:9/x'}", "$ref that leads out of it"),
        ("    ask:", "    prompt:", "cases 1 ask: Field required"),
        ("    result:", "    # result:", "expect needs a result"),
        ("{type: integer}", "[" * 40 + "]" * 40, "more than 32 levels"),
    ],
)
def test_a_mistake_in_a_users_file_is_found_before_a_launch(tmp_path, old, new, message):
    (path := tmp_path / "mine.yaml").write_text(OWN.replace(old, new))
    (problem,) = preflight.settings_problems(profile.load("cpu", {"tool_calls.files": path}))
    assert message in problem.message
