import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab import profile
from dsv4lab.errors import BadInput
from dsv4lab.prepare import download
from dsv4lab.profile import document, values
from dsv4lab.serving import command, preflight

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
        parsed = document.parse(text, "x")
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


def test_only_real_model_profiles_honour_the_variables(tmp_path, monkeypatch):
    rehearsals = [profile.load(name) for name in ("cpu", "mini")]
    exported = {"MODEL_ID": "a/b", "MODEL_DIR": str(tmp_path / "w"), "SERVED_MODEL_NAME": "s"}
    exported |= {"RUN_MODEL_DIR": str(tmp_path / "r"), "MAX_MODEL_LEN": "64K", "TOPKS": "8 16"}
    for name, value in exported.items():
        monkeypatch.setenv(name, value)
    assert [profile.load(name) for name in ("cpu", "mini")] == rehearsals
    dsw = profile.load("dsw")
    assert (dsw.model.id, dsw.topk_sweep.values) == ("a/b", [8, 16])
    assert download.location(dsw.model) == tmp_path / "w"
    line = " ".join(command.build(dsw, "python3").argv)
    assert f"--model {tmp_path / 'r'} --served-model-name s --host 127.0.0.1" in line
    assert "--max-model-len 65536" in line
    assert profile.load("dsw", "model.served_name=t").model.served_name == "t"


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
    assert "abcdefgh" not in str(command.build(exposed, "python3"))
