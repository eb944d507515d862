"""Tool calls: the judge, the conditions, speculation, and a user's own cases."""

import itertools
import json
from collections import Counter

import pytest
import yaml
from helpers import lab_on
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from dsv4lab import profile
from dsv4lab.client.reply import Reply
from dsv4lab.errors import BadInput
from dsv4lab.experiments import tool_calls
from dsv4lab.experiments.tool_calls import asking, cases, judging, speculation, tool_files
from dsv4lab.experiments.tool_calls.conditions import CONDITIONS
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
    assert judging.judge(reply, LOCKER)[0] == outcome


def test_every_case_has_valid_schemas_and_accepts_its_own_answer_alone():
    subset = cases.bfcl(90)
    assert set(Counter(case.name.rpartition("_")[0] for case in subset).values()) == {30}
    assert subset[:9] == cases.bfcl(9)
    for case in (*subset, *cases.own("agent"), *cases.own("two_turn")):
        for tool in case.tools:
            Draft202012Validator.check_schema(tool["function"]["parameters"])
        calls = right_answer(case)
        assert judging.judge(Reply(tool_calls=calls[::-1]), case) == ("pass", ""), case.name
        assert judging.judge(Reply(tool_calls=calls + calls[:1]), case)[0] != "pass"
        extra = call(
            calls[0]["function"]["name"],
            json.loads(calls[0]["function"]["arguments"]) | {"made_up": 1},
        )
        assert judging.judge(Reply(tool_calls=[extra, *calls[1:]]), case)[0] != "pass"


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
    records = asking.ask_planned(lab)
    assert len(tool_calls.rates(records)) == 8
    assert {(r["padding_tokens"], r["outcome"], r["turns"]) for r in records} == {
        (0, "pass", 2),
        (1024, "near_miss_name", 1),
    }
    assert all(1000 < r["prompt_tokens"] < 1150 for r in records if r["padding_tokens"])
    assert any("top_p" in body for _, body in server.requests)
    conclusion = tool_calls.conclude(records, lab.profile)
    assert [check.verdict for check in conclusion.checks] == [
        "passed",
        "passed",
        "failed",
        "failed",
    ] * 2
    assert "after 1K tokens: cases that otherwise pass fail here: 2 near" in conclusion.warnings[0]


def concluded(server, *settings):
    server.sees_tools = True
    lab = lab_on(server, "tool_calls.suites=two_turn", *settings, stage="tool_calls")
    return lab, tool_calls.conclude(tool_calls.measure(lab), lab.profile, lab.strength)


def test_calls_whose_load_did_not_hold_are_not_judged_and_are_asked_again(serve):
    def answer(prompt):
        return (
            {"status": 429}
            if refuses and agent(prompt) == "Words." and "\n" in prompt
            else agent(prompt)
        )

    refuses = True
    lab, conclusion = concluded(serve(answer=answer), "tool_calls.load_streams=2")
    assert conclusion.verdict == "not judged" and "load did not hold" in conclusion.gaps()[0]
    assert conclusion.lines[0] == "two_turn: 4 of 8 calls were right."
    assert conclusion.badges == [{"name": "tool calls", "status": "not judged", "score": "4/8"}]
    refuses = False
    assert tool_calls.conclude(tool_calls.measure(lab), lab.profile).verdict == "passed"
    assert len(lab.run.records.of("tool_call")) == 8 + 4


def twenty_cases(outcome_of):
    """Records of 20 cases in each of eight conditions."""
    every = itertools.product(range(20), (False, True), (0, 1024), (0, 2))
    return [
        {"suite": "agent", "case": case, "outcome": outcome_of(case, *how), "error": None}
        | dict(zip(CONDITIONS, how, strict=True))
        for case, *how in every
    ]


def wrong_if(is_wrong, outcome="no_call"):
    return twenty_cases(lambda *call: outcome if is_wrong(*call) else "pass")


@pytest.mark.parametrize(
    ("records", "setting", "verdict"),
    [
        (wrong_if(lambda case, *how: case == 0), None, "passed"),
        (wrong_if(lambda case, *how: case > 0), None, "failed"),
        (wrong_if(lambda case, *how: case > 0), "model.stand_in=true", "passed"),
        (wrong_if(lambda case, *how: case > 0), "tool_calls.pass_mark=5%", "passed"),
        (wrong_if(lambda case, *how: True), "model.stand_in=true", "failed"),
        (wrong_if(lambda case, *how: True), "model={source: miniature, id: mini-weak}", "skipped"),
        (wrong_if(lambda case, streamed, *how: case == 0 and streamed), None, "failed"),
        (wrong_if(lambda case, _, long, load: case == 0 and long), None, "failed"),
        (wrong_if(lambda case, _, long, load: case == 0 and load), None, "failed"),
        (wrong_if(lambda case, *how: case == 0 and all(how)), "tool_calls.pass_mark=90%", "passed"),
        (wrong_if(lambda case, *how: case < 3 and all(how)), "tool_calls.pass_mark=90%", "failed"),
        (
            wrong_if(lambda case, *how: case == 0, "leaked_markup"),
            "tool_calls.pass_mark=5%",
            "failed",
        ),
        (wrong_if(lambda case, *how: case < 5, "cut_off"), None, "not judged"),
        (wrong_if(lambda *call: False)[::2], "tool_calls.load_streams=2", "not judged"),
        ([], None, "not judged"),
    ],
)
def test_each_condition_is_judged_by_itself(records, setting, verdict):
    loaded = profile.load("endpoint", ["tool_calls.suites=agent", *filter(None, [setting])])
    assert tool_calls.conclude(records, loaded).verdict == verdict


@pytest.mark.parametrize("streamed", [False, True])
def test_reasoning_is_sent_back_with_the_tools_result(serve, streamed):
    def answer(prompt):
        said = agent(prompt)
        return said | {"reasoning_content": "I need the tool."} if isinstance(said, dict) else said

    server = serve(answer=answer)
    tool_calls.ask(lab_on(server), LOCKER, tool_calls.Condition(streamed))
    assert server.requests[-1][1]["messages"][1]["reasoning_content"] == "I need the tool."


def test_tools_that_the_template_dropped_are_not_the_models_fault(serve):
    records = asking.ask_planned(lab_on(serve(), "tool_calls.suites=two_turn"))
    assert {record["outcome"] for record in records} == {"tools_dropped"}


def test_an_outcome_that_speculation_breaks_fails_the_stage(lab_for):
    drafting = "{engine.flags.speculative-config: {method: ngram}, model.overrides.index_topk: 8}"
    lab = lab_for(f"tool_calls.speculation_toggle={drafting}", "tool_calls.speculation_lengths=512")
    rows = to_rows(speculation.compare(lab))
    assert [(row["without"], row["with"]) for row in rows[:5]] == [("pass", "wrong")] * 4 + [
        ("pass", "pass")
    ]
    assert speculation.conclude(rows).verdict == "failed"


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "passed"),
        ({"draft_acceptance": None}, "not judged"),
        ({"draft_acceptance": 0.0}, "not judged"),
        ({"without": "wrong", "with": "wrong"}, "not judged"),
        ({"without": "wrong", "with": "wrong", "stand_in": True}, "passed"),
        ({"with": "error", "records": [{"outcome": "error", "http_status": 429}]}, "not judged"),
        ({"without": "error", "records": [{"outcome": "error", "http_status": 500}]}, "failed"),
    ],
)
def test_speculation_passes_only_if_it_ran_and_was_compared(change, verdict):
    row = {"request": "copy", "without": "pass", "with": "pass", "same_text": True, "flaw": None}
    row |= {"draft_acceptance": 0.5, "stand_in": False, "records": []}
    assert speculation.conclude([row | change]).verdict == verdict


@pytest.mark.parametrize(
    ("status", "message", "verdict"),
    [
        (500, "broken", "failed"),
        (429, "busy", "not judged"),
        (400, "too long", "not judged"),
        (400, '"auto" tool choice requires --enable-auto-tool-choice', "skipped"),
    ],
)
def test_a_call_with_no_answer_is_counted_with_its_http_status(serve, status, message, verdict):
    _, conclusion = concluded(serve(answer=lambda prompt: {"status": status, "content": message}))
    assert (conclusion.verdict, conclusion.badges[0]["score"]) == (verdict, "0/4")
    assert f"The first: HTTP {status}" in conclusion.lines[-1]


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
    assert judging.judge(Reply(tool_calls=[call("book", BOOKED | change)]), case)[0] == outcome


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
        ("{any_of: [Xi'an, 西安]}", "Paris, France", "France"),
        ("nights: 2", "night: 2", "night, which book's schema lacks. Did you mean 'nights'"),
        ("[{names: [A, B]}]", "[{any_of: [{names: []}, {ages: []}]}]", "ages, which book's"),
        ("nights: 2", "nights: two", "hotel expects what book refuses: $.nights"),
        ("{type: integer}", "{type: int}", "book, at $.properties.nights.type"),
        ("    ask:", "    prompt:", "cases 1 ask: Field required"),
        ("    result:", "    # result:", "expect needs a result"),
        ("{type: integer}", "[" * 40 + "]" * 40, "more than 32 levels"),
    ],
)
def test_a_mistake_in_a_users_file_is_found_before_a_launch(tmp_path, old, new, message):
    (path := tmp_path / "mine.yaml").write_text(OWN.replace(old, new))
    (problem,) = preflight.settings_problems(profile.load("cpu", {"tool_calls.files": path}))
    assert message in problem.message


def test_a_schema_that_refers_to_a_url_is_refused_and_nothing_is_fetched(tmp_path, serve):
    server = serve()
    connections = []
    server.verify_request = lambda request, address: connections.append(address)
    path = tmp_path / "mine.yaml"
    path.write_text(OWN.replace("{type: integer}", f"{{$ref: '{server.url}/x'}}"))
    (problem,) = preflight.settings_problems(profile.load("cpu", {"tool_calls.files": path}))
    assert "$ref that leads out of it" in problem.message and connections == []


def test_what_a_case_adds_to_its_records_id_stays_as_it_is(tmp_path):
    path = tmp_path / "m.yaml"
    path.write_text(
        "tools:\n- {name: now, strict: true}\n"
        "cases:\n- {ask: Hi, call: {name: now}, result: '12', expect: '1'}\n"
    )
    assert [LOCKER.digest(), cases.from_file(path)[0].digest()] == [
        "eaaf118e56fa85bc",
        "5a79d49729bddb30",
    ]


NAMES = st.sampled_from(["a", "b", "c"])


@given(st.lists(NAMES, min_size=1, max_size=4), st.sets(NAMES), st.booleans())
def test_a_case_is_refused_just_when_its_schema_lacks_a_name(tmp_path, path, listed, is_open):
    """The case expects one value, nested under the names of `path`."""
    arguments, schema = 1, {}
    for name in reversed(path):
        arguments = {name: arguments}
        schema = {"properties": dict.fromkeys(listed, schema)}
        schema |= {"additionalProperties": True} if is_open else {}
    case = {"ask": "Go.", "call": {"name": "t", "arguments": arguments}}
    text = json.dumps({"tools": [{"name": "t", "parameters": schema}], "cases": [case]})
    (file := tmp_path / "mine.json").write_text(text)
    if is_open or set(path) <= listed:
        assert tool_files.read(file).cases[0].calls[0].arguments == arguments
    else:
        with pytest.raises(BadInput, match="schema lacks"):
            tool_files.read(file)
