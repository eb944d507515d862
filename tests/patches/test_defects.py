"""A known defect that changes answers is built, or else the launch is refused."""

import shutil
from dataclasses import replace

import pytest
import wheels
from harness import surveyed
from helpers import FAKES, cli, cli_json, sets

from dsv4lab import patches, verdicts
from dsv4lab.base import files, overlay
from dsv4lab.patches import (
    Source,
    assessment,
    building,
    catalogue,
    own,
    sources,
    status,
)
from dsv4lab.patches.catalogue import causal_verify
from dsv4lab.profile.schema import Engine, Patches
from dsv4lab.report import site
from dsv4lab.server import patching, preflight
from dsv4lab.server.failures import ServerFailed

ROPE = "vllm/models/deepseek_v4/common/rope.py"
LOUD = "KNOWN WRONG ANSWERS"
SKIP = "patches.skip=window_rope"


def install(version="0.28.0"):
    return patches.install_at(wheels.vllm(version))


def stock_rope():
    return Source(install().roots).text(ROPE)


def defects(survey):
    return [defect.sentence for defect in assessment.known_defects(survey)]


def with_copy(tmp_path, text, version="0.28.0", **options):
    files.write(tmp_path / "mine" / ROPE, text)
    theirs = own.read([tmp_path / "mine"], install(version))
    return sources.survey(install(version), "gfx942", own=theirs, **options)


@pytest.mark.parametrize("version", ["0.20.1", "0.22.1", "0.26.0", "0.28.0", "0.30.0", "0.35.0"])
def test_a_release_is_wholly_mended_and_its_image_is_known_by_its_version(version):
    read = surveyed(version)
    assert assessment.alarms(read) == [] and verdicts.decide(assessment.checks(read)) == "passed"
    unread = sources.survey(replace(read.install, roots={}, unseen=True), "gfx942")
    needed, known = (
        {id for id, finding in each.findings.items() if finding.status == "needed"}
        for each in (read, unread)
    )
    needed = {id for id in needed if catalogue.patches()[id].affects_answers}
    mended_by_its_aiter = {"aiter_64bit_offsets"} if version == "0.30.0" else set()
    assert known == needed - mended_by_its_aiter
    (said,) = defects(unread)
    assert "patches.vllm_dir" in said and all(id in said for id in known)


def test_every_patch_that_affects_answers_has_an_edit_and_its_versions():
    for patch in catalogue.patches().values():
        assert not patch.affects_answers or (patch.edit and patch.known_in), patch.id


def test_skipping_a_fix_for_a_crash_is_only_a_warning():
    survey = sources.survey(install("0.20.1"), "gfx942", skip=["sparse_decode_fallback"])
    assert defects(survey) == []
    assert "sparse_decode_fallback is needed" in assessment.warnings(survey)[0]


def test_a_defect_whose_edit_does_not_apply_is_not_put_down_for_review(tmp_path):
    text = Source(install("0.26.0").roots).text(causal_verify.FILE)
    unknown = text.replace("B = q.shape[0]", causal_verify.WHOLE_REQUEST).encode()
    links = overlay.listing(install("0.26.0").roots["vllm"], "vllm/")
    overlay.build(tmp_path, links, {causal_verify.FILE: unknown})
    survey = sources.survey(replace(install("0.26.0"), roots={"vllm": tmp_path / "vllm"}), "gfx942")
    (defect,) = assessment.known_defects(survey)
    assert "causal_verify is not built" in defect.sentence and not defect.chosen
    assert causal_verify.FILE not in survey.files


@pytest.mark.parametrize("version", ["0.28.0", "0.35.0"])  # with our fix, and with vLLM's own
def test_a_users_file_that_brings_the_defect_back(version, tmp_path):
    (said,) = defects(with_copy(tmp_path, stock_rope(), version))
    assert "patches.files undo the needed fixes window_rope" in said


def test_a_users_own_fix_takes_the_place_of_a_skipped_one(tmp_path):
    survey = with_copy(tmp_path, Source(install("0.35.0").roots).text(ROPE), skip=["window_rope"])
    assert assessment.alarms(survey) == [] and survey.built["window_rope"] == "yours"
    untouched = with_copy(tmp_path, stock_rope() + "mine = 1\n", skip=["window_rope"])
    assert "patches.skip leaves out" in defects(untouched)[0]


@pytest.mark.parametrize("skip", [[], ["window_rope"]])
def test_a_users_file_that_is_not_recognised_is_a_doubt(skip, tmp_path):
    survey = with_copy(tmp_path, "rewritten = True\n", skip=skip)
    (said,) = assessment.alarms(survey)
    assert status.conclude(survey).verdict == "not judged"
    assert "MAY BE WRONG" in said and "window_rope" in said


def test_status_and_the_notebook_say_so_loudly():
    where = ("--vllm", wheels.vllm("0.28.0"), "--gpu", "gfx942", *sets(SKIP))
    lines = cli("patch", "status", *where).stdout.splitlines()
    assert (
        lines[-1].startswith(f"Warning: {LOUD}")
        and "needed          window_rope (NOT BUILT)" in lines
    )
    code, answer = cli_json("patch", "status", *where)
    assert code == 1 and "window_rope" in answer["defects"][0]
    concluded = status.conclude(sources.survey(install(), "gfx942", skip=["window_rope"]))
    assert LOUD in concluded.lines[0] and concluded.headlines == [("Patches", concluded.lines[0])]
    assert concluded.verdict == "failed"


def test_a_rocm_build_with_no_gpu_in_sight_is_not_judged():
    rocm = replace(install(), version=patches.parse_version("0.28.0+rocm723"))
    assert status.conclude(sources.survey(rocm, None)).verdict == "not judged"
    assert status.conclude(sources.survey(install(), None)).verdict == "passed"


def test_no_build_of_aiter_can_write_through_a_link(tmp_path):
    for name in ("vllm/__init__.py", "aiter/__init__.py", "aiter/jit/build/module_a/build.ninja"):
        files.write(tmp_path / "site" / name, "")
    files.write(tmp_path / "site/aiter/jit/module_a.so", "")
    roots = {name: tmp_path / "site" / name for name in ("vllm", "aiter")}
    survey = sources.survey(replace(install(), roots=roots), None)
    survey.files["aiter/mine.py"], survey.changed_by["aiter/mine.py"] = b"", ["mine"]
    linked = building.build(survey, tmp_path / "overlay").linked
    assert [name for name in linked if "/jit/" in name] == ["aiter/jit/module_a.so"]


@pytest.fixture
def defective(toy, tmp_path):
    """Settings under which the fake engine has vLLM 0.28's RoPE, and so needs window_rope."""
    packages = shutil.copytree(FAKES, tmp_path / "site")
    files.write(
        packages / ROPE,
        stock_rope().replace("from vllm", "# from vllm").replace(" -> RotaryEmbedding", ""),
    )
    python = tmp_path / "engine" / "python"
    python.write_text(python.read_text().replace(str(FAKES), str(packages)))
    return ["patches.gpu=gfx942"]


def levels(profile):
    return [problem.level for problem in preflight.check(profile) if LOUD in problem.message]


def test_the_launch_is_refused_with_the_cure(defective, lab_for, toy):
    lab = lab_for(*defective, SKIP)
    with pytest.raises(ServerFailed) as refusal:
        lab.server()
    assert all(word in str(refusal.value) for word in (LOUD, "out of patches.skip", "--force"))
    assert lab.run.records.of("launch") == []
    code, answer = cli_json("check", toy, *sets(*defective, SKIP))
    assert code != 0 and answer["problems"][0]["kind"] == "fix_left_out"


@pytest.mark.slow
def test_a_forced_launch_is_told_so_and_its_report_too(defective, toy):
    assert cli("server", "up", toy, *sets(*defective, SKIP)).returncode == 1
    forced = cli("server", "up", toy, "--force", *sets(*defective, SKIP))
    assert forced.returncode == 0 and LOUD in forced.stdout
    assert LOUD in site.build().read_text()
    again = cli("server", "up", toy, *sets(*defective, SKIP))
    assert again.returncode == 1 and LOUD in again.stderr


def test_an_arm_does_not_excuse_a_fix_that_its_run_leaves_out(defective, lab_for):
    arm = lab_for(*defective, SKIP).at({"patches.skip": "all"})
    with pytest.raises(ServerFailed, match=LOUD):
        arm.server()


def test_a_build_with_nothing_to_change_succeeds(toy):
    code, answer = cli_json("patch", "build", toy)
    assert (code, answer["files"], answer["imported"]) == (0, [], False)
    assert "There is nothing to patch." in cli("patch", "build", toy).stdout
    code, answer = cli_json("patch", "build", toy, *sets("patches.enable=load_marker"))
    assert (code, answer["imported"]) == (0, True)


@pytest.mark.parametrize(
    ("flags", "built"),
    [({"spec-method": "mtp", "spec-tokens": 1}, True), ({"config": "a.yaml"}, True), ({}, False)],
)
def test_speculation_gets_its_fixes_however_it_may_be_asked_for(flags, built):
    survey = patching.survey_of(install(), Patches(gpu="gfx942"), None, Engine(flags=flags))
    assert ("draft_lengths" in survey.built) == built


@pytest.mark.slow
@pytest.mark.needs("canary")
def test_the_canary_fails_on_a_known_defect_that_it_does_not_see(defective, toy):
    settings = sets(*defective, SKIP, "canary={size: tiny, needles: 1, distances: []}")
    code, answer = cli_json("canary", toy, *settings)
    (finding,) = answer["findings"]
    assert (code, finding["check"]) == (1, "known defects") and LOUD in finding["message"]
    assert answer["needles"]["found"] == answer["needles"]["asked"] > 0
    code, answer = cli_json("canary", toy, *settings, *sets("engine.ignore_preflight=true"))
    assert code == 0 and LOUD in answer["defects"][0]


@pytest.mark.needs("sweep")
def test_a_stock_arm_and_a_negative_case_are_launched(defective, lab_for):
    lab = lab_for(*defective, "topk_sweep.arms={stock: {patches.skip: all}}")
    patching.build(lab.profile)
    assert levels(lab.profile) == ["warning"]
    arm = lab.at(lab.profile.topk_sweep.arms["stock"])
    assert arm.endpoint.url and arm.backend.engine_label.startswith("stock")
    assert "defects" not in lab.run.read()
    assert lab_for(*defective, SKIP).at({}, planned=True).endpoint.url


@pytest.mark.needs("sweep")
def test_an_arm_does_not_excuse_the_run_itself(defective, lab_for):
    lab = lab_for(*defective, "patches.skip=all", "topk_sweep.arms={stock: {patches.skip: all}}")
    with pytest.raises(ServerFailed, match=LOUD):
        lab.at(lab.profile.topk_sweep.arms["stock"]).server()


@pytest.mark.needs("sweep")
def test_an_arm_that_would_be_refused_is_named_before_the_sweep(defective, lab_for):
    arms = "topk_sweep.arms={amd: {patches.gpu: gfx942}}"
    assert levels(lab_for(SKIP, arms).profile) == ["error"]


def test_the_canary_is_launched_with_a_warning(defective, lab_for):
    lab = lab_for(*defective, SKIP)
    canary = lab.at({"model": {"source": "canary", "id": "canary-tiny"}})
    assert (levels(lab.profile), levels(canary.profile)) == (["error"], ["warning"])
