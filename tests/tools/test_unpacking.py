"""Logs, profiles and filler that are packed, damaged or in another encoding."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import tarfile
import zipfile
from random import Random

import pytest
from helpers import BIN
from hypothesis import given
from hypothesis import strategies as st

from dsv4lab.base import files
from dsv4lab.errors import BadInput
from dsv4lab.tools.diagnosis import diagnose_stream, logs, unpacking

HEALTHY = b"INFO:     Application startup complete.\n"
FULL = "OSError: Disk quota exceeded: /数据/模型权重"
FAILED = f"{FULL}\n".encode()
CHATTER = "".join(f"INFO: request {Random(n).random()}\n" for n in range(5000)).encode()


def zipped(*members, method=zipfile.ZIP_DEFLATED, name="{}.log"):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for number, member in enumerate(members):
            archive.writestr(name.format(number), member)
    return data.getvalue()


def tarred(member):
    data, entry = io.BytesIO(), tarfile.TarInfo("a.log")
    entry.size = len(member)
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(member))
    return data.getvalue()


def diagnose(data):
    return diagnose_stream(io.BytesIO(data))


PACKERS = [gzip.compress, lzma.compress, bz2.compress, zipped]


@pytest.mark.parametrize("pack", PACKERS)
def test_a_packed_log_from_a_file_and_from_a_pipe(pack, tmp_path):
    (tmp_path / "log").write_bytes(data := pack(CHATTER + FAILED))
    for name in (tmp_path / "log", "-"):
        argv = [BIN / "dsv4lab", "diagnose", name, "--json"]
        done = subprocess.run(argv, input=data, capture_output=True, check=True)
        assert json.loads(done.stdout)["exception"] == FULL
    assert diagnose(pack(HEALTHY)).kind == "none"


@pytest.mark.parametrize(
    "data",
    [
        zipped(FAILED, HEALTHY),
        zipped(HEALTHY, b"Killed\n", Random(0).randbytes(999), gzip.compress(FAILED)),
        lzma.compress(CHATTER) + lzma.compress(FAILED),
        bz2.compress(CHATTER) + bz2.compress(FAILED),
        gzip.compress(FAILED + CHATTER)[:-999],
        lzma.compress(FAILED + CHATTER)[:-999],
        bytes(99_999) + FAILED,
        CHATTER + Random(0).randbytes(9999) + b"\n" + FAILED,
    ],
    ids=range(8),
)
def test_a_cause_is_found_among_several_members_and_beside_damage(data):
    assert diagnose(data).exception == FULL


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (tarred(FAILED), "tar archive"),
        (gzip.compress(tarred(FAILED)), "tar archive"),
        (Random(0).randbytes(99_999), "not a log"),
        (bytes(99_999), "not a log"),
        (zipped(), "not a log"),
        (zipped(b"<a/>", name="[Content_Types].xml"), "not a log"),
        (gzip.compress(gzip.compress(gzip.compress(gzip.compress(FAILED)))), "not a log"),
        (zipped(*[HEALTHY] * 201), "over 200 files"),
        (zipped(FAILED, method=zipfile.ZIP_BZIP2), "rare method"),
        *((pack(CHATTER + FAILED)[:999], "cut short") for pack in PACKERS),
    ],
    ids=range(13),
)
def test_what_cannot_be_read_is_never_called_healthy(data, words):
    with pytest.raises(BadInput, match=words):
        diagnose(data)


@given(st.sampled_from(PACKERS), st.integers(8, 999), st.integers(1, 255), st.booleans())
def test_a_damaged_archive_gives_a_failure_or_a_clear_error(pack, place, change, cut):
    data = bytearray(pack(FAILED))
    place = 8 + place % (len(data) - 8)
    data[place] ^= change
    try:
        assert diagnose(data[:place] if cut else data).kind != "none"
    except BadInput as error:
        assert str(error)


@pytest.mark.parametrize("pack", [*PACKERS, lambda data: zipped(*[gzip.compress(data[::9])] * 9)])
def test_the_limit_is_on_the_unpacked_size(pack, monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_LOG_BYTES", 99_999)
    with pytest.raises(BadInput, match="over the limit"):
        diagnose(pack(b"a" * 200_000))


@pytest.mark.parametrize(
    "data",
    [
        FULL.encode("gbk"),
        CHATTER + FULL.encode("gbk"),
        "进度 ████████\n".encode() + FULL.encode("gbk"),
        b"\xff\xe9 junk\n" + FAILED,
    ],
    ids=["gbk", "after ascii", "mixed", "bad bytes"],
)
def test_a_log_in_gbk(data, tmp_path):
    assert diagnose(data).exception == FULL
    (tmp_path / "log").write_bytes(data)
    assert logs.tail(tmp_path / "log", 1) == FULL


@given(
    st.text("模型加载完成显存不足请稍后再试，。", min_size=4),
    st.integers(0, 99),
    st.integers(128, 255),
)
def test_gbk_is_read_and_utf8_with_a_bad_byte_is_not_taken_for_it(text, place, byte):
    assert files.as_gbk(f"a: 问题{text}𠀀\n".encode("gb18030")) == f"a: 问题{text}𠀀\n"
    data = text.encode()
    place = 3 * (place % len(text))
    assert files.as_gbk(data[:place] + bytes([byte]) + data[place:]) is None


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Müller", "latin-1"),
        ("Größe", "latin-1"),
        ("CONFIGURAÇÃO", "latin-1"),
        ("créées", "cp1252"),
        ("модель", "cp1251"),
    ],
)
def test_another_encoding_is_refused_and_not_misread(text, encoding, tmp_path):
    (tmp_path / "a.yaml").write_bytes(f"a: 1\nb: {text}\n".encode(encoding))
    with pytest.raises(BadInput, match="line 2: not UTF-8"):
        files.read_text(tmp_path / "a.yaml", 99)


def test_a_text_file_in_gbk(tmp_path):
    (tmp_path / "a.yaml").write_bytes("# 显存不足时调低\r\na: 1\r\n".encode("gbk"))
    assert files.read_text(tmp_path / "a.yaml", 99) == "# 显存不足时调低\na: 1\n"
