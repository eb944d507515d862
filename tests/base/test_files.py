"""Bytes become text, as people and programs save them."""

from random import Random

import pytest
from helpers import ROOT

from dsv4lab.base import files, publishing
from dsv4lab.errors import BadInput, Failed

ENCODINGS = ["utf-8", "utf-8-sig", "gbk", "gb18030", "utf-16", "utf-16-le", "utf-16-be"]
COMMENTS = ["改", "注释", "显存不足时调低", "配置文件，请勿修改。"]
# What programs print, and what does not look like text.
PIECES = [
    *("100%|██████████| 4/4 [00:01<00:00]\r", "\x1b[32mOK\x1b[0m\n", "^^^^~~~\n", "=====>", "$@"),
    *("\b\b\b", "\x01", "\x07", "é", "😀", " ", "abc", "\n", "# coding: gbk\n", *COMMENTS),
]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "a.yaml").write_bytes(data)
        return files.read_text(tmp_path / "a.yaml", 1 << 20)

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_short_file_with_one_chinese_comment(encoding, read):
    for comment in COMMENTS:
        for text in (f"# {comment}\nextends: cpu\n", f"a: 1 # {comment}\n"):
            assert read(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_shipped_profile(encoding, read):
    for path in ROOT.glob("params/*.yaml"):
        text = f"{path.read_text()}# 显存不足时调低\n"
        assert read(text.encode(encoding)) == text


def test_output_in_utf8_is_always_read_as_utf8():
    rng = Random(0)
    for _ in range(3000):
        text = "".join(rng.choices([*PIECES, "\0"], k=rng.choice([1, 2, 3, 8, 50])))
        assert files.as_text(text.encode()) == text


def test_a_file_in_utf8_is_read_as_utf8_however_short_or_odd(read):
    rng = Random(0)
    for _ in range(1500):
        text = "".join(rng.choices([*PIECES, "a: ~\n", "{}"], k=rng.choice([1, 2, 3, 8, 100])))
        assert read(text.encode()) == text.replace("\r\n", "\n").replace("\r", "\n")


def test_any_output_is_read_and_its_other_lines_stay_whole():
    rng = Random(0)
    for _ in range(500):
        junk = rng.randbytes(rng.randrange(20))
        text = files.as_text("模型\n".encode() + junk + "\n显存不足".encode("gbk"))
        assert text.startswith("模型\n") and text.endswith("\n显存不足")


@pytest.mark.parametrize("text", ["Müller", "Größe", "CONFIGURAÇÃO", "créées"])
def test_latin_1_is_refused_and_not_misread(text, read):
    with pytest.raises(BadInput, match="line 2: not UTF-8"):
        read(f"a: 1\nb: {text}\n".encode("latin-1"))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line", ["\x1b[32mok\x1b[0m\n", "=" * 60 + "\n"])
def test_colours_and_rules_do_not_hide_the_encoding(encoding, line, read):
    text = line * 3 + "\x1b[31mERROR /mnt/模型/x\x1b[0m\n"
    assert read(text.encode(encoding)) == text


def test_gbk_with_rare_characters_is_read(read):
    text = "extends: cpu\n# 顯存不足時調低\n"
    assert read(text.encode("gbk")) == text


@pytest.mark.parametrize(
    "data",
    [
        "vllm serve /data/modèles/ds\n".encode("latin-1"),
        "about: 中文测试\n".encode() + "# données\n".encode("latin-1"),
        "a: 1\n".encode("utf-16")[:-1],
    ],
)
def test_what_only_looks_like_an_encoding_is_refused(data, read):
    with pytest.raises(BadInput, match="Save the file as UTF-8"):
        read(data)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("ending", [b"", b"\xd8"])
def test_no_encoding_hides_a_secret_from_the_scan(encoding, ending, tmp_path):
    text = "\x1b[32mok\x1b[0m\n" * 3 + "HF_TOKEN=hf_" + "aB3dE5gH7j" * 3 + "kL9m\n"
    (tmp_path / "a.log").write_bytes(text.encode(encoding) + ending)
    with pytest.raises(Failed, match=r"a\.log"):
        publishing.require_clean(tmp_path, "The bundle")
