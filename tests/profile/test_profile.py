import codecs
import errno
import json
import os
import shutil
import subprocess
import sys

import nbformat
import pytest
from helpers import BIN, ROOT
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab import profile, workspace
from dsv4lab.base import files, folders
from dsv4lab.base.typed import commas, values
from dsv4lab.errors import BadInput, Failed
from dsv4lab.server import identity, launch, preflight, weights

TYPED = """\
extends: dsw
model:
  revision: 0731
engine:
  flags:
    max_model_len: 64k
    --kv-cache-memory-bytes: 2e10
    enforce-eager: off
topk-sweep:
  values: 1024, 1536 2K
"""


def write(tmp_path, text, name="mine.yaml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@pytest.mark.needs("sweep")
@pytest.mark.parametrize(
    "content",
    [
        TYPED,
        codecs.BOM_UTF8 + TYPED.replace("\n", "\r\n").encode(),
        TYPED.encode("utf-16"),
        TYPED.replace("  ", "\t"),
        TYPED.replace(": ", ":\u00a0"),
        f"```yaml\n{TYPED}study: DSW\n```\n",
        TYPED.replace("0731", "\u201c0731\u201d"),
    ],
)
def test_a_profile_reads_as_people_type_it(tmp_path, content):
    loaded = profile.load(write(tmp_path, content))
    assert loaded.name == "mine"
    assert loaded.model.revision == "0731"
    assert loaded.engine.flags["max-model-len"] == 65536
    assert loaded.engine.flags["kv-cache-memory-bytes"] == 20_000_000_000
    assert loaded.engine.flags["enforce-eager"] is False
    assert loaded.engine.flags["block-size"] == 256
    assert loaded.topk_sweep.values == [1024, 1536, 2048]


def test_tabs_among_spaces_are_named(tmp_path):
    with pytest.raises(BadInput, match="tabs or with spaces"):
        profile.load(write(tmp_path, TYPED.replace("    max_model_len", "\tmax_model_len")))


@given(st.integers(0, 10**6), st.sampled_from([("", 1), ("K", 1024), (" k", 1024), ("M", 2**20)]))
def test_counts(number, unit):
    assert (
        values.count(f"{number}{unit[0]}")
        == values.count(f"{number:,}{unit[0]}")
        == number * unit[1]
    )


@given(st.integers(0, 10**4))
def test_sizes_tell_decimal_from_binary(number):
    assert values.size(f"{number}GB") == values.size(f"{number}e9") == number * 10**9
    assert values.size(f"{number} GiB") == values.size(f"{number}G") == number << 30


@given(st.text(max_size=80))
def test_any_text_parses_or_is_refused_cleanly(text):
    try:
        parsed = values.parse(text, "x")
    except BadInput as error:
        assert str(error).startswith("x")
    else:
        assert parsed is None or isinstance(parsed, str | list | dict)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("needle.lenghts=2K", "Did you mean 'lengths'"),
        ("index_topk=512", "model.overrides.index_topk"),
        ("needle.depths=50", "Write 0.5 or 50%"),
        ("needle.lengths=lots", "not a count"),
        ("needle.lengths=3M", "less than or equal"),
        ("needle.repeats=1e6", "over the limit of 100,000"),
        ("engine.flags.port=1", "set engine.port"),
        ("engine.flags.api-key=abcdefgh", "Export VLLM_API_KEY"),
        ("engine.env.HF_TOKEN=abcdefgh", "would be stored"),
        ("engine.url=http://me:abcdefgh@127.0.0.1", "no key"),
        ("nonsense", "is not KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(setting, message):
    with pytest.raises(BadInput, match=message) as raised:
        profile.load("cpu", [setting])
    assert "abcdefgh" not in str(raised.value)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 10))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "more than 10,000 values"),
        ("a: " + "[" * 5000, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        ("#" * 300_000, "over the limit"),
        ("about: a\nabout: b", "line 2: 'about' is given twice"),
        ("extends: other", "circle"),
        ("- a list", "key: value"),
    ],
    ids=range(7),
)
def test_a_file_past_the_limits_is_refused(tmp_path, text, message):
    write(tmp_path, "extends: mine", "other.yaml")
    with pytest.raises(BadInput, match=message):
        profile.load(write(tmp_path, text))


@pytest.mark.needs("sweep")
def test_only_real_model_profiles_honour_the_variables(tmp_path, monkeypatch):
    rehearsals = [profile.load(name) for name in ("cpu", "mini")]
    exported = {"MODEL_ID": "a/b", "MODEL_DIR": str(tmp_path / "w"), "SERVED_MODEL_NAME": "s"}
    exported |= {"RUN_MODEL_DIR": str(tmp_path / "r"), "MAX_MODEL_LEN": "64K", "TOPKS": "8 16"}
    for name, value in exported.items():
        monkeypatch.setenv(name, value)
    assert [profile.load(name) for name in ("cpu", "mini")] == rehearsals
    dsw = profile.load("dsw")
    assert (dsw.model.id, dsw.topk_sweep.values) == ("a/b", [8, 16])
    assert weights.location(dsw.model) == tmp_path / "w"
    line = " ".join(launch.command(dsw, "python3").argv)
    assert f"--model {tmp_path / 'r'} --served-model-name s --host 127.0.0.1" in line
    assert "--max-model-len 65536" in line
    assert profile.load("dsw", "model.served_name=t").model.served_name == "t"


def test_only_our_own_cpu_engines_are_tuned_and_the_users_variables_win(monkeypatch):
    def variable(name, *loaded):
        return launch.command(profile.load(*loaded), "python3").env.get(name)

    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert [variable("OMP_NUM_THREADS", name) for name in ("mini", "cpu")] == ["1", None]
    assert [variable("GOMP_SPINCOUNT", name) for name in ("mini", "dsw")] == ["3000", None]
    assert variable("GOMP_SPINCOUNT", "mini", ["engine.env.GOMP_SPINCOUNT=7"]) == "7"
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert variable("OMP_NUM_THREADS", "mini") is None


@pytest.mark.parametrize("name", profile.names())
def test_a_shipped_profile_is_valid_and_survives_being_stored(name):
    loaded = profile.load(name, "engine.url=127.0.0.1:1/v1")
    assert not list(preflight.settings_problems(loaded))
    assert profile.from_json(loaded.model_dump(mode="json"), name) == loaded


def test_an_open_address_needs_a_key_or_consent(monkeypatch):
    exposed = profile.load("dsw", "engine.host=0.0.0.0")
    assert "VLLM_API_KEY" in preflight.settings_problems(exposed)[0].message
    assert not list(
        preflight.settings_problems(profile.change(exposed, "engine.allow_open_server=yes"))
    )
    monkeypatch.setenv("VLLM_API_KEY", "abcdefgh")
    assert not list(preflight.settings_problems(exposed))
    assert "abcdefgh" not in str(launch.command(exposed, "python3"))


@pytest.mark.needs()
@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("cpu", "f3396b381dd64399"),
        ("dsw", "6cb5cac2a8c2ceb2"),
        ("endpoint", "d3dad9fd396d18dc"),
        ("mi300x", "625367f5b50882b9"),
        ("mini", "8a1501b45a630d77"),
    ],
)
def test_the_settings_behind_record_ids_never_change(name, digest):
    released = profile.load(ROOT / "tests" / "stored" / "params-83a1bad" / f"{name}.yaml")
    assert files.digest(identity.server_settings(released)) == digest
    moved = profile.change(released, "model.dir=/w engine.port=9 engine.stop_timeout_s=1")
    assert files.digest(identity.server_settings(moved)) == digest
    assert (
        files.digest(identity.server_settings(profile.change(released, "engine.env.A=1"))) != digest
    )


@pytest.mark.needs("sweep", "canary")
def test_each_setting_says_whether_it_can_change_a_result():
    neutral = ["about", "ray", "ray.address", "model.dir", "engine.start-timeout-s"]
    neutral += ["engine.milestones.0", "requests.timeout_s", "canary.required", "patches.pack"]
    counts = ["engine", "engine.flags.port", "model.overrides.size", "canary.size", "rays"]
    counts += ["patches.pack_version", "requests.thinking", "experiments.about.ray", "name"]
    assert [key for key in neutral + counts if profile.can_change_a_result(key)] == counts


def test_experiments_are_inherited_changed_and_stored(tmp_path):
    write(tmp_path, "extends: cpu\nexperiments:\n  copying: {words: [x], n: 1}\n", "base.yaml")
    mine = write(tmp_path, "extends: base\nexperiments:\n  copying: {n: 2K}\n  My-Test:\n")
    loaded = profile.load(mine, "experiments.copying.words=[a,b] experiments.new.max-tokens=8")
    loaded = profile.change(loaded, {"experiments.new.bias": {" The-End": (0.5, None, "2K")}})
    assert loaded.experiments == {
        "copying": {"words": ["a", "b"], "n": 2048},
        "My-Test": {},
        "new": {"max_tokens": 8, "bias": {" The-End": [0.5, None, "2K"]}},
    }
    stored = json.loads(loaded.model_dump_json())
    assert profile.from_json(stored, "run") == loaded
    del stored["experiments"]
    assert profile.from_json(stored, "run").experiments == {}


CIRCLE = []
CIRCLE.append(CIRCLE)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("a/b.n", 1, "not a notebook's name"),
        ("a", 3, "key: value"),
        ("a.n", {1, 2}, "only what JSON can hold"),
        ("a.n", float("nan"), "only what JSON can hold"),
        ("a.n", CIRCLE, "nested more than 12"),
        ("a.n", json.loads("[" * 11 + "]" * 11), "nested more than 12"),
        ("a.n", [0] * 10_000, "more than 10,000 values"),
        ("a.n", "x" * 300_000, "over the limit"),
        ("a.headers", {"X-Api-Key": "abcdefgh"}, "would be stored"),
        ("a.urls", ["http://me:abcdefgh@127.0.0.1"], "would be stored"),
    ],
    ids=range(10),
)
def test_a_bad_setting_of_an_experiment_is_refused(key, value, message):
    with pytest.raises(BadInput, match=message) as raised:
        profile.load("cpu", {f"experiments.{key}": value})
    assert "abcdefgh" not in str(raised.value)


@pytest.fixture
def edited(tmp_path):
    """A workspace whose mini.yaml has been edited, with one notebook that loads it."""
    home = tmp_path / "home"
    shutil.copytree(ROOT / "params", home / "params")
    with (home / "params" / "mini.yaml").open("a") as file:
        file.write("name: edited\n")
    cell = "from dsv4lab import profile\nassert profile.load('mini').name == 'edited'"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    (home / "notebooks").mkdir()
    nbformat.write(notebook, home / "notebooks" / "mine.ipynb")
    return home


def test_an_edited_profile_is_found_from_other_folders(edited, monkeypatch):
    mine = edited / "params" / "mini.yaml"
    monkeypatch.chdir(edited / "notebooks")
    assert profile.find("mini") == mine
    monkeypatch.chdir(ROOT)
    assert profile.find("mini") == ROOT / "params" / "mini.yaml"
    monkeypatch.setenv("JPY_SESSION_NAME", str(edited / "notebooks" / "mine.ipynb"))
    assert (profile.find("mini"), workspace.root()) == (mine, edited)
    shutil.rmtree(edited / "notebooks")
    monkeypatch.chdir(edited)
    assert profile.find("mini") == mine


@pytest.mark.needs()
def test_papermill_finds_the_workspace_of_its_notebook(edited, tmp_path):
    options = ["-k", "python3", "-l", "python", "--cwd", ROOT]
    argv = [BIN / "papermill", "home/notebooks/mine.ipynb", tmp_path / "out.ipynb", *options]
    env = os.environ | {"PWD": str(tmp_path)}
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.needs()
def test_falling_back_to_a_shipped_profile_is_said_once(edited, tmp_path):
    def said(folder):
        script = "from dsv4lab import profile; profile.load('mini'); profile.load('mini')"
        argv = [sys.executable, "-c", script]
        return subprocess.run(argv, cwd=folder, capture_output=True, text=True, check=True).stderr

    assert said(tmp_path).count(str(ROOT / "params" / "mini.yaml")) == 1
    assert said(edited) == said(ROOT / "notebooks") == ""


@pytest.mark.parametrize(("number", "cure"), [(errno.ENOSPC, "Free"), (errno.EROFS, "writable")])
def test_a_disk_that_cannot_be_written_is_explained(number, cure, tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(Failed, match=f"{tmp_path / 'out'}: {os.strerror(number)}.*{cure}"):
        files.write_json(tmp_path / "out" / "run.json", {})
    assert list((tmp_path / "out").iterdir()) == []


def test_only_an_empty_or_marked_folder_is_ours(tmp_path):
    folder = tmp_path / "site"
    folders.require_ours(folder, None, "a bundle")
    for name in (".git", "CNAME"):
        files.write(folder / name, "")
    folders.require_ours(folder, ".mark", "a report", ignore=["CNAME"])
    for path, marker in ((folder, ".mark"), (folder, None), (folder / "CNAME", ".mark")):
        with pytest.raises(BadInput, match="Choose"):
            folders.require_ours(path, marker, "a report")
    (folder / ".mark").touch()
    folders.require_ours(folder, ".mark", "a report")


ONE_NUMBER = ["262,144", "8,192", "32,768", "65,536", "1,500", "163,840", "128,000", "1,048,576"]


@pytest.mark.needs("tuning")
@pytest.mark.parametrize("number", [*ONE_NUMBER, "512,8,192", "8,192,16,384", "2K,8,192"])
@pytest.mark.parametrize(
    "setting",
    [
        "needle.lengths={}",
        "needle.lengths=[{}]",
        "tuning.keys.max-num-batched-tokens={}",
        "tuning.keys={{max-num-batched-tokens: [{}]}}",
        "experiments.mine={{sizes: [[{}]]}}",
    ],
)
def test_a_list_never_cuts_a_number_at_its_thousands_separator(setting, number):
    with pytest.raises(BadInput, match="may be one number or several"):
        profile.load("cpu", [setting.format(number)])


@pytest.mark.parametrize(
    "typed", ["512,1024", "1,2,4", "8,16,128", "64,128", "128,256,512", "300,600", "1,8,100"]
)
def test_a_usual_list_needs_no_spaces(typed):
    meant = [int(number) for number in typed.split(",")]
    for form in (typed, f"[{typed}]"):
        assert profile.load("cpu", [f"load.streams={form}"]).load.streams == meant


@given(st.lists(st.integers(0, 10**7), min_size=1, max_size=6))
def test_a_list_with_spaces_always_reads_and_one_without_is_never_changed(numbers):
    assert values.infer(values.parse(str(numbers), "x")) == numbers
    assert values.infer(values.many(str(numbers))) == numbers
    tight = str(numbers).replace(" ", "")
    assert values.infer(values.parse(tight, "x", foreign=True)) == numbers


def test_no_length_in_whole_k_is_cut_unless_its_parts_are_powers_of_two():
    written = [f"{k << 10:,}" for k in range(1, 2049)]
    assert [text for text in written if not commas.ambiguity(text)] == ["64,512"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{gib: 1,500}", "'500' has no value"),
        ("a:\n  - {city: Paris, France}", "line 2: 'France' has no value"),
        ("{gib:1}", "space after its colon"),
    ],
)
def test_a_comma_that_cuts_a_value_in_braces_is_refused(text, message):
    with pytest.raises(BadInput, match=message):
        values.parse(text, "x")


def test_what_is_not_ambiguous_is_read_as_meant():
    read = values.parse("{a: , b: '', c: &e '', d: *e, e: '1,500', f: ['8,192']}", "x")
    assert read == {"a": None, "b": "", "c": "", "d": "", "e": "1,500", "f": ["8,192"]}
    loaded = profile.load("cpu", ["load.goodput=ttft:1,500,tpot:50", "load.output_tokens=1,500"])
    assert (loaded.load.goodput, loaded.load.output_tokens) == ({"ttft": 1500, "tpot": 50}, 1500)


@given(
    st.text(" \t\u00a0\u3000\u200ba#:字", max_size=12),
    st.sampled_from(["  ", "\t", "\u00a0\u00a0"]),
    st.sampled_from([" ", "\t", "\u3000"]),
)
def test_quoted_text_and_a_text_block_stay_as_they_are(text, indent, gap):
    lines = [f'double:{gap}"{text}"', f"single:{gap}['{text}']", f"block:{gap}|"]
    lines += [f"{indent}first", f"{indent}\tx{text}x"]
    read = values.parse("top:\n" + "".join(f"{indent}{line}\n" for line in lines), "x")
    assert read["top"] == {"double": text, "single": [text], "block": f"first\n\tx{text}x\n"}


def test_a_mistyped_section_is_refused_in_the_folder_of_the_shipped_profiles(tmp_path, monkeypatch):
    shipped = workspace.shipped
    (tmp_path / "mine.yaml").write_text("engine: {kind: external}\nneddle: {lengths: 1K}\n")
    monkeypatch.setattr(workspace, "shipped", lambda n: tmp_path if n == "params" else shipped(n))
    with pytest.raises(BadInput, match="Did you mean 'needle'"):
        profile.load("mine")
