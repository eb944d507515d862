"""A stored answer is evidence only for the server that gave it."""

import itertools
import shutil

import pytest
from fake_model import FakeModel
from fake_server import find_keys
from helpers import FAKES, cli, sets
from servers import when, wrong_digit

import dsv4lab
from dsv4lab.errors import BadInput, Failed, NotJudged
from dsv4lab.experiments import needle
from dsv4lab.runs import every_run
from dsv4lab.runs.results import Results
from dsv4lab.server import engines, external

GRID = "needle={lengths: 512, depths: [0, 1], seed: 1}"


def loops(prompt):
    return {"content": " the" * 40, "finish": "length"}


def opened(server, stage="needle", **more):
    return dsv4lab.open(
        "endpoint", settings=[f"engine.url={server.url}", GRID], stage=stage, **more
    )


def needles(lab):
    """What notebook 06 does. Returns the conclusion's words."""
    lab.conclude(needle.conclude(needle.measure(lab)))
    return " ".join(line["text"] for line in lab.results.read()["conclusion"]["lines"])


def asked(server):
    return sum(path != "/tokenize" for path, _ in server.requests)


@pytest.fixture(autouse=True)
def looks_every_time(monkeypatch):
    monkeypatch.setattr(external, "FRESH_S", 0)
    monkeypatch.setattr(external, "IDLE_RATIO", 0)


@pytest.mark.parametrize("stage", ["needle", "door"])
@pytest.mark.parametrize("reopened", [True, False])
@pytest.mark.parametrize("starts", [(None, None), (100.0, 200.0), (100.0, None), (None, 200.0)])
def test_a_concluded_stage_asks_a_server_that_may_have_changed(serve, stage, reopened, starts):
    server = serve()
    server.started = starts[0]
    lab = opened(server, stage)
    needles(lab)
    server.answer, server.started = loops, starts[1]
    with pytest.raises(Failed, match="Found 0 of 2"):
        needles(opened(server, stage) if reopened else lab)


def test_a_server_that_has_been_stopped_does_not_pass(serve):
    server = serve()
    server.started = 100.0
    needles(opened(server))
    server.shutdown()
    server.server_close()
    with pytest.raises(Failed, match="No answer from"):
        needles(opened(server))


def test_the_same_process_is_not_asked_again_and_the_result_says_when_it_was(serve):
    server = serve()
    server.started = 100.0
    assert "reused" not in needles(opened(server))
    assert "Stored results reused: 2, given " in needles(opened(server))
    assert asked(server) == 2 and len(every_run()) == 1


@pytest.mark.parametrize(("starts", "more"), [((None, None), 0), ((100.0, 200.0), 2)])
def test_an_interrupted_stage_goes_on_unless_the_server_was_restarted(serve, starts, more):
    server = serve()
    server.started = starts[0]
    needle.measure(opened(server))
    server.started = starts[1]
    needles(opened(server))
    assert asked(server) == 2 + more


def test_a_run_that_is_named_is_read_and_never_mixed_with_a_new_process(serve):
    server = serve()
    server.started = 100.0
    lab = opened(server)
    needles(lab)
    server.started = 200.0
    assert "Stored results reused" in needles(dsv4lab.open(run=lab.run.name, stage="needle"))
    assert asked(server) == 2
    with pytest.raises(NotJudged, match="restarted"):
        needles(dsv4lab.open(run=lab.run.name, stage="needle", lengths="512,1K"))


def test_a_restart_before_the_conclusion_is_not_judged(serve):
    server = serve()
    server.started = 100.0
    lab = opened(server)
    df = needle.measure(lab)
    server.started = 200.0
    with pytest.raises(NotJudged, match="restarted"):
        lab.conclude(needle.conclude(df))
    assert "Found 2 of 2" in needles(lab) and asked(server) == 4


def test_several_processes_behind_one_address_pass_and_are_asked_again(serve):
    class Turns:
        times = itertools.cycle(["100.0", "200.0"])

        def __format__(self, spec):
            return next(self.times)

    server = serve()
    server.started = Turns()
    for times in (1, 2):
        assert "Found 2 of 2" in needles(opened(server)) and asked(server) == 2 * times


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize(
    ("started", "change", "requests"),
    [
        (None, {}, 1),
        (1.0, {}, 1),
        (1.0, {"started": 2.0}, 2),
        (1.0, {"started": None}, 2),
        (None, {"started": 9e9}, 2),
        (None, {"model": "other"}, 2),
    ],
)
def test_a_question_of_ones_own_is_reused_unless_the_server_is_known_to_have_changed(
    serve, started, change, requests, second
):
    server = serve()
    server.started = started
    first = serve() if second else server
    for _ in range(2):
        lab = opened(first, "mine").at({"engine.url": server.url})
        lab.ask("Hi")
        lab.conclude("It answers.")
        vars(server).update(change)
    assert asked(server) == requests


@pytest.mark.slow
def test_a_resume_asks_a_restarted_server_in_a_new_run(serve):
    server = serve()
    server.started = 100.0
    assert cli("run", "--url", server.url, "--only", "needle", *sets(GRID)).returncode == 0
    assert "passed earlier" in cli("run", "--resume").stdout
    server.answer, server.started = loops, 200.0
    done = cli("run", "--resume")
    assert done.returncode == 1 and "has been restarted" in done.stdout and len(every_run()) == 2


@pytest.mark.slow
def test_a_restart_between_two_stages_takes_the_first_ones_pass_back(serve):
    class Restarts:
        def __format__(self, spec):
            return "200.0" if Results(every_run()[0], "launch").concluded_at() else "100.0"

    server = serve()
    server.started = Restarts()
    done = cli("run", "--url", server.url, "--only", "launch,needle", *sets(GRID))
    assert done.returncode == 3 and "[launch] is not judged after all" in done.stdout
    assert "[needle] passed" in done.stdout


def test_another_address_is_asked_under_its_own_name(serve):
    first, second = serve(), serve(answer=lambda prompt: "second")
    second.model = "other"
    lab = opened(first, "mine")
    lab.ask("Hi")
    record = lab.at({"engine.url": second.url}).ask("Hi")
    assert (record["answer"], record["served_model"]) == ("second", "other")
    assert lab.ask("Again")["answer"] == find_keys("Again")
    lab.conclude("Both answer.")


def test_another_addresss_needles_do_not_pass_this_runs_stage(serve):
    lab = opened(serve(answer=loops)).at({"engine.url": serve().url})
    with pytest.raises(NotJudged, match="another address"):
        needles(lab)


def test_a_run_keeps_its_model_when_the_list_changes_its_order(serve):
    server = serve()
    server.others = ["alias"]
    opened(server, "mine").ask("Hi")
    server.model, server.others = "alias", ["fake"]
    opened(server, "mine").ask("Again")
    assert [body["model"] for _, body in server.requests] == ["fake", "fake"]


def test_weights_that_are_edited_under_an_open_lab_are_neither_served_nor_passed(toy, tmp_path):
    lab = dsv4lab.open(toy, stage="needle")
    needles(lab)
    config = tmp_path / "weights" / "config.json"
    config.write_text(config.read_text().replace("512", "16"))
    with pytest.raises(BadInput, match="weights or patches have changed"):
        lab.server(fresh=True)
    with pytest.raises(NotJudged, match="weights, patches or versions"):
        needles(lab)


@pytest.fixture
def own_vllm(toy, tmp_path):
    """The toy profile's engine, from a copy that a test may edit. A variable makes it wrong."""
    shutil.copytree(FAKES, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    python = tmp_path / "engine" / "python"
    python.write_text(python.read_text().replace(str(FAKES), str(tmp_path / "site")))
    source = tmp_path / "site" / "vllm" / "entrypoints" / "openai" / "api_server.py"
    switches = 'os.getenv("VLLM_ROCM_USE_AITER") or os.getenv("MY_KERNEL")'
    source.write_text(
        source.read_text().replace(">= 0.5 else", f">= 0.5 and not ({switches}) else")
    )
    engines.describe.cache_clear()
    return source


def edit_in_place(source):
    source.write_text(source.read_text().replace(">= 0.5 and", ">= 9000 and"))


@pytest.mark.parametrize("change", ["VLLM_ROCM_USE_AITER", "MY_KERNEL", "source"])
def test_what_reaches_our_engine_makes_it_another_server(toy, own_vllm, monkeypatch, change):
    first = dsv4lab.open(toy, stage="needle")
    assert "Found 4 of 4" in needles(first)
    records, original = first.run.records.of("needle"), own_vllm.read_text()
    with monkeypatch.context() as patch:
        if change == "source":
            edit_in_place(own_vllm)
        else:
            patch.setenv(change, "1")
        with pytest.raises(NotJudged, match="as it is now"):
            needles(first)
        with pytest.raises(Failed, match="Found 0 of 4"):
            needles(dsv4lab.open(toy, stage="needle"))
        with pytest.raises(BadInput, match="measured another server"):
            needles(dsv4lab.open(run=first.run.name, stage="needle"))
    own_vllm.write_text(original)
    again = dsv4lab.open(toy, stage="needle")
    assert "Found 4 of 4" in needles(again) and again.run.records.of("needle") == records


@pytest.mark.slow
def test_a_resume_after_an_export_asks_the_new_server(toy, own_vllm, monkeypatch):
    assert cli("run", toy, "--only", "needle").returncode == 0
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_ROCM_USE_AITER", "1")
        done = cli("run", "--resume")
    assert done.returncode == 1 and "Found 0 of 4" in done.stdout
    assert "VLLM_ROCM_USE_AITER was not set and is 1" in done.stdout
    assert cli("run", toy, "--resume").returncode == 0 and len(every_run()) == 2


def test_what_differs_between_shells_leaves_the_server_the_same(toy, monkeypatch):
    first = dsv4lab.open(toy, stage="needle")
    needles(first)
    for name in ("HIP_VISIBLE_DEVICES", "VLLM_LOGGING_LEVEL", "JPY_SESSION_NAME", "TERM"):
        monkeypatch.setenv(name, "0")
    assert dsv4lab.open(toy, stage="needle").run == first.run


@pytest.mark.parametrize("name", ["weights/tokenizer.json", "chat.jinja"])
def test_an_edited_tokenizer_or_template_makes_it_another_server(toy, tmp_path, name):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    template = {"engine.flags.chat-template": str(tmp_path / "chat.jinja")}
    first = dsv4lab.open(toy, stage="needle", settings=template, keep_server=False)
    needles(first)
    (tmp_path / name).write_text('{"edited": true}')
    assert dsv4lab.open(toy, stage="needle", settings=template).run != first.run


@pytest.mark.slow
def test_a_run_that_stored_no_surroundings_is_judged_by_its_environment_report(toy, monkeypatch):
    assert cli("run", toy, "--only", "environment,needle").returncode == 0
    (run,) = every_run()
    with run.editing() as info:
        del info["surroundings"]
    assert dsv4lab.open(toy, stage="needle").run == run
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    assert dsv4lab.open(toy, stage="needle").run != run


@pytest.mark.needs("audit")
@pytest.mark.slow
def test_a_failure_stands_when_other_parameters_ask_something_else(serve):

    from dsv4lab.experiments import audit

    fault = when(lambda asked: asked.tokens > 1500, wrong_digit)
    server = serve(FakeModel, fault, thinks="never", patience_s=0)
    server.started = 100.0

    def audited(lengths, **more):
        small = {"streams": 2, "samples": 8, "output_tokens": 600}
        lab = opened(server, "audit", lengths=lengths, **small, **more)
        lab.conclude(audit.conclude(audit.examine(lab)))

    with pytest.raises(Failed):
        audited("2K")
    for _ in range(2):
        with pytest.raises(NotJudged, match="With other parameters, this server failed: length"):
            audited("1K")
    assert len(every_run()) == 1
    audited("1K", run="new")


def test_a_lower_mark_judges_the_same_answers_again(serve):
    answers = itertools.cycle([find_keys, lambda prompt: "KITE_1_ORBIT"])
    server = serve(answer=lambda prompt: next(answers)(prompt))
    server.started = 100.0
    with pytest.raises(Failed):
        needles(opened(server))
    lab = opened(server, pass_mark=0.5)
    lab.conclude(needle.conclude(needle.measure(lab), lab.profile.needle.pass_mark))
    assert lab.results.read()["conclusion"]["passed"] and asked(server) == 2
