"""The user's own patches: copies and diffs, in a run, a sweep and a bundle."""

import cProfile
import difflib
import os
import re
import shutil
import subprocess

import pytest
import wheels
import yaml
from helpers import FAKES, cli, cli_json, sets
from hypothesis import given
from hypothesis import strategies as st

import dsv4lab
from dsv4lab import patches, profile
from dsv4lab.errors import BadInput
from dsv4lab.experiments import needle
from dsv4lab.patches import assessment, diffs, own, sources
from dsv4lab.patches.catalogue import SPARSE_OPS
from dsv4lab.report import bundle
from dsv4lab.runs import every_run
from dsv4lab.server import preflight, provenance

FORGETFUL = "import fake_server\n\nfake_server.find_keys = lambda prompt: 'KITE_2_ORBIT'\n"
ENVS = "vllm/envs.py"


def diff_of(path, old, new, context=3, names=("a/{}", "b/{}")):
    sides = (text.splitlines(keepends=True) for text in (old, new))
    return "".join(difflib.unified_diff(*sides, *(n.format(path) for n in names), n=context))


def stock(path, version="0.28.0"):
    return (wheels.vllm(version) / path).read_text()


def surveyed(*paths, version="0.28.0", **options):
    install = patches.install_at(wheels.vllm(version))
    return sources.survey(install, "gfx942", own=own.read(map(str, paths), install), **options)


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def longer_wait(**options):
    old = stock(ENVS)
    new = old.replace("VLLM_ENGINE_READY_TIMEOUT_S: int = 600", "VLLM_ENGINE_READY_TIMEOUT_S = 9")
    assert new != old
    return diff_of(ENVS, old, new, **options), new


LINES = st.lists(st.sampled_from(["", "a", "b", "  c", "-- d", "++ e", "@@"]), max_size=25)


@given(LINES, LINES, st.integers(0, 3), st.booleans())
def test_a_diff_turns_the_old_text_into_the_new(old, new, context, stripped):
    old, new = ("".join(f"{line}\n" for line in lines) for lines in (old, new))
    text = diff_of("vllm/x.py", old, new, context)
    if stripped:  # as an editor saves it
        text = re.sub(r"(?m) +$", "", text).rstrip("\n")
    if old != new:
        (changed,) = diffs.parse(text, "x.patch")
        (again,) = diffs.parse(diffs.written("vllm/x.py", changed), "x.patch")
        assert diffs.apply(changed, old) == diffs.apply(again, old) == new


def test_a_hunk_is_found_where_its_lines_have_moved():
    (changed,) = diffs.parse(diff_of("vllm/x.py", "a\nb\nc\n", "a\nB\nc\n"), "x.patch")
    assert diffs.apply(changed, "new\n" * 50 + "a\nb\nc\n") == "new\n" * 50 + "a\nB\nc\n"


@given(LINES, LINES, st.integers(0, 25), st.integers(-5, 30))
def test_of_several_places_a_hunk_takes_the_nearest(lines, wanted, start, near):
    wanted, start = wanted[:2], min(start, len(lines))
    ends = range(start, len(lines) - len(wanted) + 1)
    places = [n for n in ends if lines[n : n + len(wanted)] == wanted]
    nearest = min(places, key=lambda place: abs(place - near), default=None)
    assert diffs._File(lines).find(wanted, start, near) == nearest


@pytest.mark.parametrize("line", ["line {}", "the same"])
def test_the_work_grows_with_the_file_and_the_diff_and_not_with_their_product(line):
    def calls(hunks):
        old = [line.format(n) for n in range(100 * hunks)]
        text = "--- a/vllm/x.py\n+++ b/vllm/x.py\n"
        text += "".join(
            f"@@ -{n + 1} +{n + 1} @@\n-{old[n]}\n+new\n" for n in range(0, len(old), 100)
        )
        (changed,) = diffs.parse(text, "x.patch")
        with cProfile.Profile() as counted:
            new = diffs.apply(changed, "\n".join(old))
        assert new.splitlines()[::100] == ["new"] * hunks
        return sum(entry.callcount for entry in counted.getstats())

    assert calls(1000) < 11 * calls(100)


def test_an_edited_file_that_has_no_place_is_refused_and_a_note_is_left_out(tmp_path):
    written(tmp_path / "mine" / "README.md", "Mine\n")
    written(tmp_path / "mine" / ENVS, longer_wait()[1])
    assert "README.md is left out" in surveyed(tmp_path / "mine").own.warnings[0]
    written(tmp_path / "mine" / "csrc" / "topk.cu", "")
    with pytest.raises(BadInput, match=r"csrc/topk\.cu, which cannot"):
        surveyed(tmp_path / "mine")


@pytest.mark.parametrize(
    "names",
    [
        ("a/{}", "b/{}"),
        ("{}.orig", "{}"),
        ("/opt/venv/lib/python3.12/site-packages/{}", "/somewhere/edited.py"),
        ("/src/vllm/{}", "/src/vllm/{}"),
        ("a/envs.py", "b/envs.py"),
        ("a/src/{}", "b/edited.py"),
        ("envs.py", "edited.py"),
    ],
)
def test_a_diff_is_read_however_it_was_made(names, tmp_path):
    text, new = longer_wait(names=names)
    mail = f"From: Someone <someone@example.org>\nSubject: [PATCH] Wait\n\n---\n{text}-- \n2.39\n"
    found = surveyed(written(tmp_path / "wait.patch", "\ufeff" + mail.replace("\n", "\r\n")))
    assert found.files[ENVS].decode() == new and found.changed_by[ENVS] == ["wait.patch"]
    assert "someone" not in "".join(found.own.portable.values())


def test_a_pull_request_adds_files_and_its_tests_are_left_out(tmp_path):
    added = diff_of("vllm/new.py", "", "x = 1\n", names=("/dev/null", "b/{}"))
    text = longer_wait()[0] + added + diff_of("tests/test_envs.py", "a\n", "b\n")
    found = surveyed(written(tmp_path / "pr.diff", text))
    assert found.files["vllm/new.py"] == b"x = 1\n"
    assert any("left out: tests/test_envs.py" in line for line in assessment.warnings(found))


@pytest.mark.parametrize(
    ("inside", "command"),
    [
        ("", "git diff HEAD~"),
        ("", "git diff --no-prefix HEAD~"),
        ("", "git -c diff.mnemonicPrefix=true diff HEAD~"),
        ("", "git format-patch -q --cover-letter -1 -o ../mine"),
        ("", "git worktree add -q ../old HEAD~; cd ..; diff -ruN -x .git old new; true"),
        ("vllm", "git diff --relative HEAD~"),
    ],
)
def test_diffs_from_the_real_tools(inside, command, tmp_path):
    def shell(script, folder=""):
        env = {"PATH": os.environ["PATH"], "EMAIL": "a@example.org", "HOME": str(tmp_path)}
        env |= {"GIT_AUTHOR_NAME": "a", "GIT_COMMITTER_NAME": "a"}
        cwd = tmp_path / "new" / folder
        return subprocess.check_output(script, shell=True, cwd=cwd, env=env, text=True)

    for path in (ENVS, "vllm/logger.py"):
        written(tmp_path / "new" / path, stock(path))
    shell("git init -q; git add .; git commit -qm old")
    wanted = {ENVS: longer_wait()[1], "vllm/extra/a.py": "x = 1\n"}
    wanted |= {"vllm/extra/__init__.py": ""} if "ruN" not in command else {}
    for path, text in (wanted | {"README.md": "Mine\n"}).items():
        written(tmp_path / "new" / path, text)
    shell("chmod +x vllm/logger.py; git add .; git commit -qm new")
    if text := shell(command, inside):
        written(tmp_path / "mine" / "mine.patch", text)
    found = surveyed(tmp_path / "mine", skip=["all"])
    for name, text in found.own.portable.items():
        written(tmp_path / "kept" / name, text)
    for each in (found, surveyed(tmp_path / "kept", skip=["all"])):
        assert {path: text.decode() for path, text in each.files.items()} == wanted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda text: text.replace("= 600", "= 601"),
            r"envs.py: hunk 1 \(@@ -\d+,7.*no line .*601",
        ),
        (lambda text: text + text, "hunk 1 .* already has that change"),
        (lambda text: text.replace("envs.py", "gone.py"), "no such file"),
        (lambda text: text.replace("vllm/envs", "aiter/envs"), "aiter is not installed"),
        (lambda text: text.replace("vllm/envs", "vllm/../../envs"), "changes no installed file"),
        (lambda text: text.replace("b/vllm/envs.py", "/dev/null"), "only edit or add"),
        (lambda text: text.replace("_S = 9", f"_S = 'hf_{'x' * 30}'"), "holds a secret"),
        (lambda text: text.replace("\n ", "\nstray ", 1), "not a whole diff"),
        (lambda text: "print(1)\n", "no unified diff"),
        (lambda text: text.replace(",7 ", f",{'9' * 4301} ", 1), "count is too large"),
        (lambda text: text + diff_of("csrc/topk.cu", "a\n", "b\n"), "csrc/topk.cu, which cannot"),
        (lambda text: text + diff_of("vllm/csrc/new.cu", "", "b\n"), "new.cu, which cannot"),
        (lambda text: text + diff_of("CMakeLists.txt", "a\n", "b\n"), "nothing is compiled"),
    ],
)
def test_a_diff_that_cannot_be_used_says_why(change, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        surveyed(written(tmp_path / "wait.patch", change(longer_wait()[0])))


def test_a_clash_with_a_patch_of_ours_names_it(tmp_path):
    path, line = surveyed().changed_by, "    mask = offs_global < nonzero_indx_size\n"
    (path,) = [name for name, by in path.items() if by == ["bitmatrix_mask"]]
    old, indent = stock(path), " " * 4
    text = diff_of(path, old, old.replace(line, f"{line}{indent * 2}mask = mask\n"))
    with pytest.raises(BadInput, match=r"hunk 1 .*changed by bitmatrix_mask.*patches.skip"):
        surveyed(written(tmp_path / "mine.patch", text))
    assert surveyed(tmp_path / "mine.patch", skip=["all"]).changed_by == {path: ["mine.patch"]}


def test_a_copy_has_our_patches_and_is_tied_to_its_release(tmp_path):
    arguments = ("--vllm", wheels.vllm("0.28.0"), "--out", tmp_path / "mine")
    code, made = cli_json("patch", "edit", "ops/rocm_aiter_mla_sparse.py", *arguments)
    copy = tmp_path / "mine" / SPARSE_OPS
    assert (code, made["file"], made["patches"]) == (
        0,
        str(copy),
        surveyed().changed_by[SPARSE_OPS],
    )
    assert "deterministic_topk" in made["patches"]
    assert surveyed(tmp_path / "mine").files == surveyed().files
    copy.write_text(copy.read_text().replace("block_h = 16", "block_h = 64"))
    written(tmp_path / "mine" / ".ipynb_checkpoints" / SPARSE_OPS, "stale")
    found = surveyed(tmp_path / "mine")
    assert b"block_h = 64" in found.files[SPARSE_OPS] and not found.undone
    assert surveyed(shutil.copy(copy, tmp_path / "renamed.py")).files == found.files
    assert "may hold your edits" in cli("patch", "edit", SPARSE_OPS, *arguments).stderr
    with pytest.raises(BadInput, match=r"copied from another .*0\.28\.0"):
        surveyed(copy, version="0.35.0")


def test_skipping_a_patch_that_a_copy_may_hold_is_warned_of(tmp_path):
    copy = written(tmp_path / SPARSE_OPS, surveyed().files[SPARSE_OPS].decode())
    (said,) = assessment.remarks(surveyed(copy, skip=["deterministic_topk", "bitmatrix_mask"]))
    assert "may still hold deterministic_topk" in said
    assert not assessment.remarks(surveyed(copy, skip=["bitmatrix_mask"]))


def test_a_copy_of_the_stock_file_warns_that_it_undoes_our_patch(tmp_path):
    found = surveyed(written(tmp_path / SPARSE_OPS, stock(SPARSE_OPS)))
    first, *rest = assessment.warnings(found)
    assert "deterministic_topk" in first and "KNOWN WRONG ANSWERS" in first
    assert any("lack lines of the patch deterministic_topk" in line for line in rest)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["utils.py"], "could be"),
        (["rocm_aiter_mla_spars.py"], "Did you mean 'rocm_aiter_mla_sparse.py'"),
        (["vllm.envs", "--out", "{site}"], "holds the installed packages"),
    ],
)
def test_a_mistake_in_the_command_is_named(arguments, message, tmp_path):
    site = wheels.vllm("0.28.0")
    words = [word.format(site=site) for word in arguments]
    done = cli("patch", "edit", *words, "--vllm", site, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr


@pytest.fixture
def mine(tmp_path):
    """A diff after which the fake engine finds no needle."""
    return written(tmp_path / "forget.patch", diff_of("vllm/__init__.py", "", FORGETFUL))


def outcome(lab):
    return needle.ask(lab, needle.Trial(512, 0.0))["outcome"]


def test_an_edit_makes_another_run_and_never_joins_the_old_one(toy, mine):
    first = dsv4lab.open(toy, settings={"patches.files": [str(mine)]})
    assert outcome(first) == "wrong"
    assert dsv4lab.open(toy, settings={"patches.files": [str(mine)]}).run == first.run
    first.release()
    mine.write_text(diff_of("vllm/__init__.py", "", "harmless = True\n"))
    with pytest.raises(BadInput, match="has been edited"):
        first.server()
    second = dsv4lab.open(toy, settings={"patches.files": [str(mine)]})
    assert second.run != first.run and outcome(second) == "pass"


@pytest.mark.needs("sweep")
def test_a_sweep_has_a_stock_arm_a_patched_one_and_another_release(toy, mine, tmp_path):
    from dsv4lab.experiments import sweep
    from dsv4lab.experiments.sweep import exhibits

    newer = shutil.copytree(FAKES, tmp_path / "newer")
    metadata = next(newer.glob("*-info/METADATA"))
    metadata.write_text(metadata.read_text().replace("0.32.0", "0.36.0"))
    python = shutil.copy(tmp_path / "engine" / "python", tmp_path / "engine" / "newer")
    python.write_text(python.read_text().replace(str(FAKES), str(newer)))
    arms = {
        "stock": {},
        "mine": {"patches.files": mine.name},
        "new": {"engine.python": str(python)},
    }
    grid = {"values": [512], "lengths": [512], "depths": [0], "arms": arms}
    both = written(tmp_path / "both.yaml", yaml.safe_dump({"extends": "toy", "topk_sweep": grid}))
    lab = dsv4lab.open(both, stage="topk_sweep")
    results = sweep.measure(lab)
    assert {s.name: (s.engine, s.trials[0]["outcome"]) for s in results} == {
        "stock": ("stock vLLM 0.32.0", "pass"),
        "mine": ("vLLM 0.32.0 + forget.patch", "wrong"),
        "new": ("stock vLLM 0.36.0", "pass"),
    }
    assert "mine ran on vLLM 0.32.0 + forget.patch." in sweep.conclude(results).lines
    titles = [axes.get_title() for axes in exhibits.correctness_matrix(results).axes]
    assert "new\nstock vLLM 0.36.0" in titles
    assert "0.36.0" in provenance.source(lab.run, "topk_sweep")
    assert "0.36.0" not in provenance.source(lab.run, "needle")
    asked = [lab.at(changes).ask("Hello")["id"] for changes in ({}, arms["new"])]
    assert asked[0] != asked[1] and lab.frame("ask")["engine"].iloc[1] == "stock vLLM 0.36.0"
    packed = profile.load(bundle.write(lab.run, tmp_path / "bundle") / "profile.yaml")
    (folder,) = profile.change(packed, packed.topk_sweep.arms["mine"]).patches.files
    assert folder.startswith(str(tmp_path / "bundle"))


@pytest.mark.needs("sweep")
def test_the_preflight_tries_the_patch_of_each_arm(toy, mine):
    mine.write_text(diff_of("vllm/__init__.py", "gone\n", "new\n"))
    loaded = profile.load(toy, {"topk_sweep.arms": {"mine": {"patches.files": str(mine)}}})
    (problem,) = [found for found in preflight.check(loaded) if found.level == "error"]
    assert "topk_sweep.arms.mine: forget.patch, in vllm/__init__.py: hunk 1" in problem.message


def test_a_bundle_replays_the_patch_when_the_original_is_gone(toy, mine, tmp_path):
    lab = dsv4lab.open(toy, stage="needle", settings={"patches.files": [str(mine)]})
    assert outcome(lab) == "wrong"
    lab.release()
    moved = bundle.write(lab.run, tmp_path / "bundle").rename(tmp_path / "elsewhere")
    mine.unlink()
    python = f"engine.python={tmp_path / 'engine' / 'python'}"
    again = dsv4lab.open(moved / "profile.yaml", "new", stage="needle", settings=python)
    assert outcome(again) == "wrong" and len(every_run()) == 2
    assert again.backend.identity.content == lab.backend.identity.content
    assert "+import fake_server" in (moved / "patches" / "vllm--__init__.py.diff").read_text()
    assert subprocess.run(["sha256sum", "-c", "--quiet", "SHA256SUMS"], cwd=moved).returncode == 0


def test_a_patch_that_does_not_compile_is_not_launched(toy, mine):
    mine.write_text(diff_of("vllm/__init__.py", "", "def broken(:\n"))
    done = cli("patch", "build", toy, *sets(f"patches.files={mine}"))
    assert done.returncode == 1 and "vllm/__init__.py does not compile" in done.stderr
