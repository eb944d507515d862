"""Installing through the index that pip or uv is configured with, here one on loopback."""

import functools
import hashlib
import os
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import spare_port

from dsv4lab.errors import Failed
from dsv4lab.server import installing


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Its address, and the hash of its one wheel. No other host can be reached."""
    wheel = tmp_path / "mirror" / "toy" / "toy-1.0-py3-none-any.whl"
    wheel.parent.mkdir(parents=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("toy.py", "")
        archive.writestr(
            "toy-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: toy\nVersion: 1.0"
        )
        archive.writestr("toy-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("toy-1.0.dist-info/RECORD", "")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=wheel.parent.parent)
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    closed = f"http://127.0.0.1:{spare_port()}"
    own = {"HOME": tmp_path, "XDG_CONFIG_HOME": tmp_path / "config", "XDG_CONFIG_DIRS": tmp_path}
    offline = {"HTTPS_PROXY": closed, "NO_PROXY": "127.0.0.1", "UV_HTTP_RETRIES": 0}
    for name, value in (own | offline).items():
        monkeypatch.setenv(name, str(value))
    yield f"http://127.0.0.1:{server.server_port}", hashlib.sha256(wheel.read_bytes()).hexdigest()
    server.shutdown()


@pytest.mark.parametrize(
    ("where", "text"),
    [
        ("config/pip/pip.conf", "[global]\nindex-url = {url}"),
        (".pip/pip.conf", "\ufeff[install]\r\nindex_url={url}\r\ntrusted-host = 127.0.0.1"),
        ("pip/pip.conf", "[global]\nindex-url = https://localhost\nextra-index-url =\n  {url}"),
        ("config/uv/uv.toml", '[[index]]\nurl = "{url}"\ndefault = true'),
        ("PIP_INDEX_URL", "{url}"),
        ("UV_DEFAULT_INDEX", "{url}"),
    ],
)
def test_a_wheel_comes_from_the_configured_index(mirror, tmp_path, monkeypatch, where, text):
    url, sha256 = mirror
    if where.isupper():
        monkeypatch.setenv(where, url)
    else:
        (tmp_path / where).parent.mkdir(parents=True)
        (tmp_path / where).write_text(text.format(url=url))
    assert (installing.unpacked("toy==1.0", sha256=[sha256], cache=tmp_path) / "toy.py").exists()


def test_an_engine_is_checked_by_hash_and_torchs_absence_is_explained(
    mirror, tmp_path, monkeypatch
):
    url, sha256 = mirror
    monkeypatch.setenv("PIP_INDEX_URL", url)
    monkeypatch.setattr(installing, "TORCH_INDEX", "https://localhost")
    lock = tmp_path / "toy.txt"
    for text, message in (("toy==1.0", "hash"), (f"toy==1.0 --hash=sha256:{'0' * 64}", "mismatch")):
        lock.write_text(text)
        with pytest.raises(Failed, match=message):
            installing.install(lock, tmp_path / "engine")
    lock.write_text(f"toy==1.0 --hash=sha256:{sha256}")
    with pytest.raises(Failed, match=r"name its folder.*in PIP_FIND_LINKS"):
        installing.install(lock, tmp_path / "engine", cpu_torch=True)
    installing.install(lock, tmp_path / "engine")
    assert list((tmp_path / "engine").glob("lib/*/site-packages/toy.py"))
