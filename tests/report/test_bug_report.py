"""Bug reports of runs that failed on our own faulty servers, and what their scripts then say."""

import ast
import contextlib
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from fake_model import FakeModel
from helpers import cli, cli_json, lab_on, snapshot, spare_port
from markdown_it import MarkdownIt
from servers import FAULTY, HEALTHY, at_times, http_500, loop, when, wrong_digit

from dsv4lab import profile
from dsv4lab.base import files
from dsv4lab.client import metrics
from dsv4lab.client.endpoint import connect
from dsv4lab.client.reply import Reply
from dsv4lab.conclusion import Conclusion
from dsv4lab.errors import BadInput, Failed
from dsv4lab.experiments import load, needle
from dsv4lab.experiments.launch import gating
from dsv4lab.lab import Lab
from dsv4lab.report import bug_report
from dsv4lab.report.bug_report import runner
from dsv4lab.runs import Run, every_run
from dsv4lab.server import patching, pinning
from dsv4lab.server.lifecycle import Server
from dsv4lab.verdicts import Check

GONE, THERE, CANNOT_TELL = 0, 1, 3
NEEDLES = "needle={lengths: [512, 1K], depths: [0], seed: 1}"
AUDIT = "audit={lengths: [1K, 3000], streams: 8, samples: 32, output_tokens: 900}"
# One for each way in which the audit's requests are sent and judged.
SOME_FAULTS = ("cache, a wrong key", "decode", "doubled JSON", "cache used far", "sampling, stray")
EVERY_FAULT = bool(os.environ.get("DSV4LAB_TEST_EVERY_FAULT"))


def status(folder, url, *words, **variables):
    """The script's exit status, in a Python that can import no package."""
    argv = [sys.executable, "-I", "-S", folder / "repro.py", url, *words]
    done = subprocess.run(argv, capture_output=True, text=True, env=variables, timeout=120)
    print(done.stdout, done.stderr)
    assert "NameError" not in done.stdout and not done.stderr
    return done.returncode


def fails(lab, conclude):
    """Run a stage as its notebook would, and return its run."""
    lab.results.begin()
    with pytest.raises(Failed) as error:
        lab.conclude(conclude(lab))
    if not lab.results.read()["conclusion"]:
        lab.results.fail(error.value)
    lab.release()
    return lab.run


def needles_of(lab):
    return fails(lab, lambda lab: needle.conclude(needle.measure(lab)))


@pytest.fixture
def report(tmp_path):
    def write(*runs, **options):
        written = bug_report.write(runs, tmp_path / "report", **options)
        page = written.files[0].read_text()
        print(page, written.warnings)
        return written.folder, page

    return write


def test_a_missed_needle_from_the_command_to_the_exit_status(serve, tmp_path):
    faulty = serve(FakeModel, when(lambda asked: asked.tokens > 700, wrong_digit))
    assert cli("needle", "--url", faulty.url, "--lengths", "512,1K,2K").returncode == 1
    folder = tmp_path / "report"
    code, answer = cli_json("bug-report", every_run()[0].name, "--out", folder)
    names = ["issue.md", "repro.py", "request.json"]
    assert (code, answer["files"]) == (0, [str(folder / name) for name in names])
    assert files.read_json(folder / "request.json") in [body for _, body in faulty.requests]
    page = (folder / "issue.md").read_text()
    first = next(r for r in every_run()[0].records.of("needle") if r["outcome"] == "wrong")
    assert page.startswith("# [Bug]: fake: wrong retrieval with a prompt of 1K tokens\n")
    assert f"holds {first['key']}." in page and repr(first["answer"]) in page
    assert "Wrong: 0 of 3 at 512, 3 of 3 at 1K, 3 of 3 at 2K." in page
    assert "TODO" in page and "were not recorded" in page and faulty.url not in page
    ast.parse((folder / "repro.py").read_text(), feature_version=(3, 10))

    assert status(folder, faulty.url + "/v1") == THERE
    for name in ("plain", "always thinks", "refuses unknown fields"):
        assert status(folder, serve(HEALTHY[name].make).url) == GONE, name
    assert status(folder, serve(FakeModel, lambda a: a.fill("!", len(a.said))).url) == THERE


def test_a_server_that_was_not_examined_never_gives_0(serve, report):
    folder, _ = report(needles_of(lab_on(serve(FakeModel, wrong_digit), NEEDLES)))
    locked, several = serve(), serve()
    locked.key = "a-key"
    several.model, several.others = "one", ["other"]
    unexamined = [
        locked,
        several,
        serve(limit=100),
        serve(count=lambda text: 9),  # it read only the prompt's end
        serve(answer=lambda _: {"status": 500}),
        serve(answer=lambda _: {"status": 429}),
        serve(answer=lambda _: {"raw": [b"<html>Sign in</html>"]}),
        serve(answer=lambda _: {"content": "The key is", "finish": "length"}),
    ]
    for url in [*(each.url for each in unexamined), f"http://127.0.0.1:{spare_port()}", "a b:c"]:
        assert status(folder, url) == CANNOT_TELL, url
    assert status(folder, locked.url, VLLM_API_KEY="a-key") == GONE
    assert status(folder, several.url, "--model", "one") == GONE


def test_a_fault_that_shows_one_time_in_three_and_one_of_the_cache(serve, report):
    flaky = serve(FakeModel, at_times(1 / 3, loop), patience_s=0)
    folder, _ = report(needles_of(lab_on(flaky, NEEDLES, "needle.repeats=9")))
    assert [status(folder, flaky.url) for _ in range(3)] == [THERE] * 3

    faulty = serve(FakeModel, when(lambda asked: asked.cached, wrong_digit))
    folder, page = report(needles_of(lab_on(faulty, NEEDLES, "needle.compare_cached=true")))
    assert "on a prefix cache hit" in page
    assert status(folder, serve(FakeModel, faulty.fault).url) == THERE
    assert status(folder, serve(FakeModel).url) == GONE
    assert status(folder, serve(FakeModel, caches=False).url) == CANNOT_TELL


def test_a_cache_hit_that_no_reply_reports_must_show_in_the_metrics(serve, report):
    faulty = serve(FakeModel, when(lambda asked: asked.cached, wrong_digit))
    folder, _ = report(needles_of(lab_on(faulty, NEEDLES, "needle.compare_cached=true")))
    silent = {"reports_cache": False}  # as vLLM is by default
    counting = silent | {"counts_tokens": True}
    assert status(folder, serve(FakeModel, faulty.fault, **silent).url) == THERE
    assert status(folder, serve(FakeModel, **silent).url) == CANNOT_TELL
    assert status(folder, serve(FakeModel, **counting).url) == GONE
    stopped = serve(FakeModel, caches=False, **counting)
    stopped.hits = 4096
    assert status(folder, stopped.url) == CANNOT_TELL


def test_old_cache_hits_do_not_count_after_a_failed_reading_of_the_metrics(monkeypatch):
    pages = ["vllm:prefix_cache_hits_total 4096\n", None]

    def call(path):
        if page := pages.pop():
            return page
        raise runner.CannotTell("HTTP 503")

    server = runner.Server("unused", 1)
    server.call = call
    monkeypatch.setattr(runner, "one_try", lambda *_: [runner.Asked(server, {}, {}, Reply())])
    with pytest.raises(runner.CannotTell, match="prefix cache"):
        runner.examine(server, {"tries": 1, "needs_cache_hit": True}, lambda _: ())


@pytest.mark.parametrize(
    ("hits", "others", "is_ours"),
    [(768, 0, True), (768, 1000, False), (768, 100, True), (0, 0, False)],
)
def test_the_cache_hits_of_another_client_do_not_count(hits, others, is_ours):
    growth = {"prefix_cache_hits": hits, "prefix_cache_queries": 2 * 800 + others}
    asked = [runner.Asked(None, {}, {}, Reply(prompt_tokens=800))] * 2
    assert runner.had_a_cache_hit(asked, growth) == is_ours


@pytest.mark.parametrize("accepted", [5.0, 8.0])
def test_only_drafts_that_were_accepted_meanwhile_count(accepted):
    page = f'vllm:spec_decode_num_accepted_tokens_total{{model_name="my model"}} {accepted}\n'
    page += 'vllm:spec_decode_num_accepted_tokens_created{model_name="m"} 1.8e+09\n'
    server = runner.Server("unused", 1)
    server.call = lambda path: page
    asked = [runner.Asked(server, {}, {}, None)]
    refused = pytest.raises(runner.CannotTell, match="draft")
    with contextlib.nullcontext() if accepted > 5 else refused:
        runner.require_conditions(asked, {"needs_drafts": True}, {metrics.ACCEPTED_DRAFTS: 5})


def test_a_fault_of_a_server_that_speculates_is_not_gone_on_one_that_does_not(
    lab_for, serve, report
):
    drafts = "engine.flags.speculative-config={method: ngram, num_speculative_tokens: 1}"
    folder, _ = report(needles_of(lab_for(NEEDLES, drafts, "model.overrides.index_topk=16")))
    assert status(folder, serve(FakeModel).url) == CANNOT_TELL
    assert status(folder, serve(FakeModel, accepts=0).url) == GONE


def test_a_refused_field_does_not_take_the_thinking_with_it(serve, report):
    def ask(lab):
        lab.ask(messages=[{"role": "user", "content": "A story."}], thinking=True, max_tokens=400)
        return "It tells one."

    plain = {"model", "messages", "max_tokens", "temperature"}
    fields = plain | {"chat_template_kwargs"}
    faulty = serve(FakeModel, when(lambda asked: asked.thinks, loop), known_fields=fields)
    folder, _ = report(fails(lab_on(faulty, stage="mine"), ask))
    assert status(folder, faulty.url) == THERE
    assert status(folder, serve(FakeModel, known_fields=fields).url) == GONE
    assert status(folder, serve(FakeModel, known_fields=plain).url) == CANNOT_TELL


@pytest.mark.slow
def test_a_lost_request_and_a_level_of_load(serve, report):
    crashing = serve(FakeModel, when(lambda asked: asked.tokens > 700, http_500))
    folder, page = report(needles_of(lab_on(crashing, NEEDLES)))
    assert "the request fails with a prompt of 1K" in page and "HTTP 500" in page
    assert (status(folder, crashing.url), status(folder, serve(FakeModel).url)) == (THERE, GONE)
    assert status(folder, f"http://127.0.0.1:{spare_port()}") == CANNOT_TELL

    busy = serve(FakeModel, when(lambda asked: asked.streams > 2, loop))
    lab = lab_on(busy, "load={streams: [1, 4], rounds: 2, output_tokens: 48}", stage="load")
    folder, page = report(fails(lab, lambda lab: load.conclude(load.measure(lab))))
    assert "replies have a loop with 4 concurrent requests" in page
    assert (status(folder, busy.url), status(folder, serve(FakeModel).url)) == (THERE, GONE)


def test_a_server_that_died_on_a_needle_has_its_log_in_the_report(lab_for, serve, report):
    lab = lab_for("engine.env.FAKE_FAULT=dies_on_needles", "engine.max_restarts=0")
    folder, page = report(needles_of(lab))
    assert "the request fails with a prompt of 512 tokens" in page
    assert "Application startup complete" in page and (folder / "server.log").exists()
    assert status(folder, serve(answer=lambda _: {"raw": [b""]}).url) == CANNOT_TELL
    assert status(folder, serve(answer=lambda _: 1 / 0).url) == THERE  # it hangs up
    assert status(folder, serve().url) == GONE


def test_the_gates_and_a_question_of_ones_own(serve, report):
    faulty = serve(answer=lambda _: "Lyon")
    lab = lab_on(
        faulty,
        "gates.questions=[{ask: Name the capital of France., expect: Paris}]",
        stage="launch",
    )
    folder, page = report(fails(lab, lambda lab: gating.conclude(gating.ask_server(lab))))
    assert "curl http://127.0.0.1:8000/v1/chat/completions" in page and "'Lyon'" in page
    assert (status(folder, faulty.url), status(folder, serve().url)) == (THERE, GONE)

    def own(lab):
        lab.ask(messages=[{"role": "user", "content": "A story."}], temperature=0.7, thinking=True)
        return "It tells one."

    looping = serve(FakeModel, loop)
    folder, _ = report(fails(lab_on(looping, stage="mine"), own))
    sent = looping.requests[-1][1]
    assert (status(folder, looping.url), status(folder, serve(FakeModel).url)) == (THERE, GONE)
    assert sent.items() <= looping.requests[-1][1].items()


@pytest.mark.needs("audit")
@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY if EVERY_FAULT else SOME_FAULTS)
def test_a_finding_of_the_audit(name, serve, report):
    from dsv4lab.experiments import audit
    from dsv4lab.experiments.audit import replay

    lab = lab_on(serve(FAULTY[name].make), AUDIT, stage="audit")
    with lab.run.editing() as info:
        info["seed"] = 0
    folder, page = report(fails(lab, lambda lab: audit.conclude(audit.examine(lab))))
    assert "dsv4lab audit" not in page and "Try " not in page
    assert ", " in page.partition("\n")[0]  # the title has the condition
    assert status(folder, serve(FAULTY[name].make).url) == THERE
    assert status(folder, serve(FakeModel).url) == GONE
    if name == SOME_FAULTS[0]:
        (stored,) = lab.run.path.glob("audit/cache-*.json")
        again = lab_on(serve(FAULTY[name].make), stage="audit")
        folder, _ = report(fails(again, lambda lab: replay.run(lab, replay.load(stored))))
        assert status(folder, serve(FAULTY[name].make).url) == THERE


@pytest.mark.needs("tool_calls")
@pytest.mark.parametrize("name", ["calls lost when streamed", "garbled arguments", "second turn"])
def test_a_tool_call(name, serve, report):
    from dsv4lab.experiments import tool_calls

    def forgets(asked):
        asked.said = ["I cannot say."] if "tool" in asked.roles else asked.said

    faulty = serve(FAULTY[name].make) if name in FAULTY else serve(FakeModel, forgets)
    faulty.patience_s = 0
    lab = lab_on(faulty, "tool_calls={suites: [two_turn]}", stage="tool_calls")
    folder, _ = report(
        fails(lab, lambda lab: tool_calls.conclude(tool_calls.measure(lab), lab.profile))
    )
    assert (status(folder, faulty.url), status(folder, serve(FakeModel).url)) == (THERE, GONE)


@pytest.mark.needs("canary")
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("cached decode", "in decode (asked again from the cache)"),
        ("window_sink", "the attention sink of a window layer"),
        pytest.param("past2", "in blocks beyond 2 GiB", marks=pytest.mark.slow),
    ],
)
def test_the_canary(fault, words, lab_for, serve, report, tmp_path):
    from fake_canary import Canary

    from dsv4lab.experiments import canary

    settings = ["canary={enabled: true, size: tiny, needles: 2}", f"engine.env.FAKE_CANARY={fault}"]
    lab = lab_for(*settings, stage="canary")
    folder, page = report(fails(lab, lambda lab: canary.conclude(canary.examine(lab))))
    assert words in page and "dsv4lab's canary" in page
    last = lab.run.records.of("canary")[-1]
    pool_bytes = last["settings"].get("engine.flags.kv-cache-memory-bytes", 0)
    faulty, sound = serve(), serve()
    faulty.canary = Canary(last, fault, pool_bytes, drafting=False)
    sound.canary = Canary(last, "", pool_bytes, drafting=False)
    assert status(folder, faulty.url) == THERE
    assert status(folder, serve().url) == CANNOT_TELL  # another model
    if pool_bytes:
        assert status(folder, sound.url) == CANNOT_TELL
        with (tmp_path / "log").open("w", buffering=1) as log, contextlib.redirect_stdout(log):
            assert status(folder, sound.url, SERVER_LOG=log.name) == GONE
    else:
        assert status(folder, sound.url) == GONE


def test_a_launch_that_failed_with_a_diff_on_an_emulated_gpu(
    toy, serve, report, tmp_path, monkeypatch
):
    entry = "vllm/entrypoints/openai/api_server.py"
    diff = f"--- a/{entry}\n+++ b/{entry}\n@@ -37,1 +37,2 @@\n"
    diff += (
        '+assert config["index_topk"] < 600, "too wide"\n fault = os.environ.get("FAKE_FAULT")\n'
    )
    files.write(tmp_path / "mine.diff", diff)
    monkeypatch.setenv("DSV4LAB_EMULATED", "gfx942")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    monkeypatch.setattr("dsv4lab.server.patching.overlays.IMPORT", "")  # the fake starts on import
    settings = [f"patches.files={tmp_path}/mine.diff", "model.overrides.index_topk=1024"]
    loaded = profile.load(toy, [*settings, "model.stand_in=true", "engine.ignore_preflight=true"])
    patching.forget()
    lab = Lab(Run.create(loaded), loaded, "launch")
    pinning.pin(lab.run)
    folder, page = report(fails(lab, lambda lab: lab.endpoint))
    patching.forget()

    assert page.startswith("# [Bug]: weights on ROCm: the server does not come up (AssertionError)")
    for words in (
        "patched,** with mine.diff",
        "(gfx942) was emulated",
        "a small stand-in",
        "0.32.0",
    ):
        assert words in page
    assert "VLLM_ROCM_USE_AITER=1" in page and """--hf-overrides '{"index_topk": 1024}'""" in page
    assert "Traceback (most recent call last)" in page and "AssertionError: too wide" in page
    assert '+assert config["index_topk"]' in (folder / "vllm.patch").read_text()
    assert "too wide" in (folder / "server.log").read_text()
    assert status(folder, f"http://127.0.0.1:{spare_port()}") == THERE
    assert status(folder, serve(answer=lambda _: {"status": 500}).url) == THERE
    assert status(folder, serve(answer=lambda _: {"status": 401}).url) == CANNOT_TELL
    assert status(folder, serve().url) == GONE

    report(needles_of(lab_on(serve(FakeModel, loop), NEEDLES)))
    assert sorted(path.name for path in folder.glob("[!.]*")) == [
        "issue.md",
        "repro.py",
        "request.json",
    ]


def test_what_a_model_or_a_user_wrote_stays_text_and_has_no_secret(
    serve, report, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "my-own-token-123")
    odd = (
        "```\n# Mine <img src=x> [a](b) @someone \x1b[2J ''' \"\"\" \\ my-own-token-123 /home/wu/a"
    )
    faulty = serve(answer=lambda _: odd)
    faulty.model = "a ``` <b>model</b> @someone\n# Mine"
    files.write(tmp_path / "filler.txt", f"Some words of my own, and {odd} here. " * 40)
    folder, page = report(needles_of(lab_on(faulty, NEEDLES, f"needle.text={tmp_path}/filler.txt")))
    html = MarkdownIt().render(page)
    assert html.count("<h1>") == 1 and "&lt;img src=x&gt;" in html
    assert [each for each in ("<img", "<b>", "<a ", "\x1b") if each in html] == []
    assert "@someone" not in page.partition("\n")[0]
    written = b"".join(snapshot(folder).values())
    assert b"my-own-token" not in written and b"/home/wu" not in written
    assert status(folder, faulty.url) == THERE


@pytest.mark.slow
def test_a_run_with_no_fault_of_a_server_is_refused(serve, lab_for, toy, report, tmp_path):
    sound = lab_on(serve(), NEEDLES)
    sound.conclude(needle.conclude(needle.measure(sound)))
    done = cli("bug-report", sound.run.name, "--out", tmp_path / "report")
    assert (
        done.returncode == 2 and "found nothing wrong with a server: needle passed" in done.stderr
    )
    refused = fails(lab_for("engine.flags.chat-template=/no/such.jinja"), lambda lab: lab.endpoint)
    with pytest.raises(BadInput, match=r"(?s)before vLLM was started.*such\.jinja"):
        report(refused)
    with pytest.raises(BadInput, match="not measured here"):
        report("published-dsw")
    faulty = needles_of(lab_on(serve(FakeModel, loop), NEEDLES))
    with pytest.raises(BadInput, match="audit did not fail"):
        report(faulty, stage="audit")
    with pytest.raises(BadInput, match="holds something other"):
        bug_report.write(faulty, tmp_path / "weights")
    assert not (tmp_path / "report").exists()


def test_a_fault_with_no_request_gets_no_script(serve, tmp_path):
    def own(lab):
        lab.ask("Hello")
        return Conclusion(["It is rude."], checks=[Check.fact("manners", False)])

    written = bug_report.write(fails(lab_on(serve(), stage="mine"), own), tmp_path / "report")
    assert written.names == ["issue.md"] and "no repro.py" in written.warnings[0]
    assert "It is rude." in written.files[0].read_text()


@pytest.fixture
def bisected(toy):
    """Bisects the toy against itself with these settings, among two harmless ones."""
    from dsv4lab.experiments import bisect

    def search(settings, **options):
        good = profile.load(toy, {"needle": {"lengths": [512], "depths": [0]}})
        bad = profile.change(good, {"engine.flags.seed": 1} | settings)
        return bisect.search(good, bad, **options).run

    return search


@pytest.mark.needs("bisect")
@pytest.mark.slow
def test_a_bisection_adds_the_guilty_change(bisected, serve, report, lab_for, tmp_path):
    run = bisected({"model.overrides.index_topk": 16}, judge="needle")
    folder, page = report(run)
    assert "config.json's index_topk: not set -> 16" in page and "vLLM        0.32.0" in page
    assert "--seed 1" in page and "Wrong: 3 of 3 at 512" in page and "is a patch" not in page
    wrong = serve(answer=lambda _: "KITE_1_ORBIT")
    assert (status(folder, wrong.url), status(folder, serve().url)) == (THERE, GONE)

    other = needles_of(lab_for("model.overrides.index_topk=32"))
    _, page = report(other, run)
    assert '{"index_topk": 32}' in page and "not set -> 16" in page
    assert "other values of model.overrides.index_topk, engine.flags.seed" in page


@pytest.mark.needs("bisect")
@pytest.mark.slow
def test_a_bisection_to_a_diff_by_a_replay_and_one_to_a_failed_launch(
    bisected, serve, report, tmp_path
):
    spoil = "import fake_server; fake_server.find_keys = lambda prompt: 'Lyon'"
    files.write(
        tmp_path / "mine.diff",
        f"--- a/vllm/__init__.py\n+++ b/vllm/__init__.py\n@@ -0,0 +1 @@\n+{spoil}\n",
    )
    asked = {"prompt": "The capital of France is", "max_tokens": 4, "expected": "Paris"}
    files.write_json(tmp_path / "asked.json", asked)
    run = bisected({"patches.files": str(tmp_path / "mine.diff")}, replay=tmp_path / "asked.json")
    folder, page = report(run)
    assert "no fault of vLLM's" in page and "'Paris'" in page and "'Lyon'" in page
    assert spoil in (folder / "vllm.patch").read_text()
    wrong = serve(answer=lambda _: "Lyon")
    assert (status(folder, wrong.url), status(folder, serve().url)) == (THERE, GONE)

    written = bug_report.write(bisected({"engine.env.FAKE_FAULT": "exit"}), folder)
    assert "The cause is kv_budget, which may be no bug" in written.warnings[0]
    page = written.files[0].read_text()
    assert "the server does not come up (ValueError), with FAKE_FAULT" in page


@pytest.mark.needs("bisect")
@pytest.mark.slow
def test_a_bisected_replay_that_went_wrong_from_the_cache_needs_a_hit(
    bisected, serve, report, tmp_path
):
    asked = {"prompt": "word " * 300 + "The capital of France is", "expected": "Paris"}
    files.write_json(tmp_path / "asked.json", [asked | {"max_tokens": 4}] * 2)
    run = bisected({"engine.env.FAKE_FAULT": "wrong_when_repeated"}, replay=tmp_path / "asked.json")
    folder, _ = report(run)
    assert status(folder, serve(FakeModel).url) == GONE
    assert status(folder, serve(FakeModel, caches=False).url) == CANNOT_TELL


@pytest.mark.needs("bisect")
def test_a_bisection_by_a_command_gets_an_issue_with_the_whole_launch(toy, report, tmp_path):
    from dsv4lab.experiments import bisect

    files.write(tmp_path / "mine.jinja", "{{ messages }}")
    flags = {"hf-overrides": '{"rope_theta": 5}', "chat-template": str(tmp_path / "mine.jinja")}
    good = profile.load(toy, {"engine.flags": flags, "model.overrides.index_topk": 256})
    bad = profile.change(good, {"engine.flags.seed": 1})
    asked = tmp_path / "asked"
    command = f"echo >>{asked}; echo Rude; test $(wc -l <{asked}) -gt 3"  # BAD is asked 3 times
    folder, page = report(bisect.search(good, bad, command=command).run)
    assert "The command exited with 1. Rude" in page and "--seed: not set -> 1" in page
    assert """--hf-overrides '{"index_topk": 256, "rope_theta": 5}'""" in page
    assert "attach the files of yours" in page
    assert (folder / "server.log").exists() and not (folder / "repro.py").exists()


@pytest.mark.needs("bisect", "accuracy")
@pytest.mark.slow
def test_a_bisection_by_the_fingerprint(bisected, serve, report, monkeypatch):
    sound, moved = serve(FakeModel), serve(FakeModel, weights=1.0)

    def reach(server):
        is_guilty = "block-size" in server.profile.engine.flags
        return replace(connect((moved if is_guilty else sound).url), start=str(id(server)))

    monkeypatch.setattr(Server, "_connect", reach)
    settings = {"engine.flags.block-size": 32, "accuracy.lengths": []}
    folder, page = report(bisected(settings, judge="fingerprint"))
    assert "logprobs move, with --block-size" in page
    assert (status(folder, moved.url), status(folder, sound.url)) == (THERE, GONE)
    assert status(folder, serve(FakeModel, logprobs=False).url) == CANNOT_TELL


def test_an_issue_that_the_user_has_edited_is_not_replaced(serve, tmp_path):
    run = needles_of(lab_on(serve(FakeModel, loop), NEEDLES))
    issue = bug_report.write(run, tmp_path / "report").files[0]
    issue.write_text("My own words")
    with pytest.raises(BadInput, match=r"issue\.md has your own changes"):
        bug_report.write(run, tmp_path / "report")
    assert issue.read_text() == "My own words" and issue.with_name("repro.py").exists()
