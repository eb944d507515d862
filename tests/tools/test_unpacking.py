"""Logs that are packed, damaged or in another encoding."""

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
from helpers import BIN, cli_json
from hypothesis import given
from hypothesis import strategies as st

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
def test_a_packed_log(pack):
    assert diagnose(pack(CHATTER + FAILED)).exception == FULL
    assert diagnose(pack(HEALTHY)).kind == "none"


@pytest.mark.parametrize("pack", [gzip.compress, zipped])  # one is read in order, and one is not
def test_the_command_reads_a_packed_log_from_a_file_and_from_a_pipe(pack, tmp_path):
    data = pack(CHATTER + FAILED)
    (tmp_path / "log").write_bytes(data)
    assert cli_json("diagnose", tmp_path / "log")[1]["exception"] == FULL
    argv = [BIN / "dsv4lab", "diagnose", "-", "--json"]
    done = subprocess.run(argv, input=data, capture_output=True, check=True)
    assert json.loads(done.stdout)["exception"] == FULL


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "gb18030", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("before", ["", CHATTER.decode()], ids=["short", "long"])
def test_a_log_in_each_encoding(encoding, before):
    assert diagnose(f"{before}{FULL}\n".encode(encoding)).exception == FULL


@given(st.integers(0, 40), st.integers(128, 255), st.integers(0, 12))
def test_a_stray_byte_or_a_cut_in_another_line_leaves_the_chinese_whole(place, byte, cut):
    before = "INFO 正在加载模型权重 100%|████|\n".encode()
    damaged = before[:place] + bytes([byte]) + before[place:]
    assert diagnose(damaged + FAILED + b"INFO " + "正在退出".encode()[:cut]).exception == FULL
