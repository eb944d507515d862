"""The real ModelScope and Hugging Face clients, each against a hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from helpers import cli_json, model_files, shard_bytes, snapshot, write_model

from dsv4lab import profile
from dsv4lab.base import files
from dsv4lab.errors import BadInput, Failed
from dsv4lab.profile.schema import Model
from dsv4lab.server import weights
from dsv4lab.server.machine import host

FIRST = "model-00001-of-00002.safetensors"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        query = {name: value[0] for name, value in parse_qs(url.query).items()}
        hub.revisions.add(query.get("Revision"))
        status, cut = 200, None
        if url.path.endswith(("/repo/files", "/repo/tree")) and "/lab/toy/" in url.path:
            listed = [
                {"Path": n, "Type": "blob", "Size": len(b), "Sha256": hashlib.sha256(b).hexdigest()}
                for n, b in hub.files.items()
            ]
            body = json.dumps({"Code": 200, "Success": True, "Data": {"Files": listed}}).encode()
        elif query.get("FilePath") in hub.files:
            start = int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0])
            hub.fetched.append((query["FilePath"], start))
            whole = hub.files[query["FilePath"]]
            body, status = whole[start:], 206 if "Range" in self.headers else 200
            cut = hub.cut.pop(query["FilePath"], None)
        else:
            status, body = 404, b'{"Code": 404, "Message": "not found"}'
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 206:
            self.send_header("Content-Range", f"bytes {start}-{len(whole) - 1}/{len(whole)}")
        self.end_headers()
        self.wfile.write(body[:cut])


@pytest.fixture(scope="module")
def listening():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()


@pytest.fixture
def hub(listening, tmp_path, monkeypatch):
    listening.files, listening.fetched = model_files(floats=500_000), []
    listening.cut, listening.revisions = {}, set()
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{listening.server_port}")
    monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("MODELSCOPE_HOME", "MODELSCOPE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "modelscope"))
    return listening


@pytest.fixture
def model(tmp_path):
    return Model(source="modelscope", id="lab/toy", revision="0731", dir=tmp_path / "weights")


def test_it_fills_the_folder_and_records_the_revision(hub, model, tmp_path, capsys):
    receipt = weights.fetch(model)
    assert {n: (tmp_path / "weights" / n).read_bytes() for n in hub.files} == hub.files
    assert receipt["revision"].startswith("0731 ") and receipt["shards"] == 2
    assert hub.revisions - {None} == {"0731"}
    assert "(100%)" in capsys.readouterr().out


@pytest.mark.needs("accuracy")
def test_a_tasks_data_comes_from_modelscope_once(hub, tmp_path):
    from dsv4lab.experiments.accuracy import harness
    from dsv4lab.experiments.accuracy.stage import AccuracySettings

    task = tmp_path / "sums.yaml"
    task.write_text("task: sums\ndataset_name: main\ntest_split: test\n")
    hub.files = {"main/test-00000-of-00001.parquet": b"ours", "other/test.jsonl": b"{}"}
    settings = AccuracySettings(task=str(task), source="modelscope", dataset="lab/toy")
    for _ in range(2):
        assert [path.read_bytes() for path in harness.Task(settings).data["test"]] == [b"ours"]
    assert len(hub.fetched) == 2
    with pytest.raises(Failed, match="Cannot fetch lab/none from ModelScope"):
        harness.Task(settings.model_copy(update={"dataset": "lab/none"}))


def test_a_broken_transfer_goes_on_from_where_it_stopped(hub, model, tmp_path):
    hub.cut[FIRST] = 3_000_000
    weights.fetch(model)
    assert (tmp_path / "weights" / FIRST).read_bytes() == hub.files[FIRST]
    assert max(start for name, start in hub.fetched if name == FIRST) > 0


def test_only_what_is_damaged_is_fetched_again(hub, model, tmp_path):
    weights.fetch(model)
    edited = json.dumps(json.loads(hub.files["config.json"]) | {"edited": True})
    (tmp_path / "weights" / "config.json").write_text(edited)
    (tmp_path / "weights" / FIRST).write_bytes(hub.files[FIRST][:999])
    hub.fetched.clear()
    weights.fetch(model)
    assert {name for name, _ in hub.fetched} == {FIRST}
    assert (tmp_path / "weights" / "config.json").read_text() == edited


def test_an_edit_of_the_hubs_readme_makes_no_other_model(hub, model, lab_for):
    def identity():
        shutil.rmtree(model.dir, ignore_errors=True)  # as a restart of the instance does
        weights.fetch(model)
        return lab.target().backend.identity.answers

    lab = lab_for(f"model={model.model_dump_json()}")
    hub.files["README.md"] = b"first"
    first = identity()
    lab.backend.endpoint()
    hub.files |= {"README.md": b"second", "assets/logo.png": b"new"}
    assert identity() == first
    hub.files["tokenizer.json"] = b"{ }"
    with pytest.raises(BadInput, match="of the model has been edited"):
        identity()


def test_a_run_that_knows_the_weights_by_all_their_files_still_resumes(hub, model, lab_for):
    lab = lab_for(f"model={model.model_dump_json()}")
    hub.files["README.md"] = b"first"
    shutil.rmtree(model.dir)
    weights.fetch(model)
    listed = sorted((n, len(b), hashlib.sha256(b).hexdigest()) for n, b in hub.files.items())
    receipt = Path(model.dir, weights.RECEIPT)
    stored = {"revision": f"0731 (content {files.digest(listed)})", "aliases": []}
    files.write_json(receipt, files.read_json(receipt) | stored)
    first = lab.target().backend.identity.answers
    lab.backend.endpoint()
    shutil.rmtree(model.dir)
    weights.fetch(model)
    assert lab.target().backend.identity.answers == first


class HuggingFace(BaseHTTPRequestHandler):
    """Serves `server.files` as the commit `server.commit` of lab/toy."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in hub.files.items()}
        name, headers = path.removeprefix(f"/lab/toy/resolve/{hub.commit}/"), {}
        if name in hub.files:
            body, headers = hub.files[name], {"ETag": ids[name], "X-Repo-Commit": hub.commit}
            if self.command == "GET":
                hub.fetched.append(name)
        elif path.startswith(f"/api/models/lab/toy/tree/{hub.commit}"):
            listed = [
                {"type": "file", "path": n, "size": len(hub.files[n]), "oid": ids[n]} for n in ids
            ]
            body = json.dumps(listed).encode()
        elif path in ("/api/models/lab/toy", f"/api/models/lab/toy/revision/{hub.commit}"):
            listed = [{"rfilename": n, "size": len(hub.files[n]), "blobId": ids[n]} for n in ids]
            body = json.dumps({"id": "lab/toy", "sha": hub.commit, "siblings": listed}).encode()
        else:
            return self.send_error(404)
        self.send_response(200)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        return self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hugging_face(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HuggingFace) as hub:
        hub.commit, hub.fetched = "a" * 40, []
        hub.files = model_files() | {"README.md": b"first", "pytorch_model.bin": b"unused"}
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def from_hugging_face(folder):
    """Downloads in a new process, since the client reads its variables when it is imported."""
    model = Model(source="huggingface", id="lab/toy", dir=folder)
    script = (
        "import sys; from dsv4lab.server import weights; "
        "weights.fetch(weights.Model.model_validate_json(sys.argv[1]))"
    )
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    subprocess.run([sys.executable, "-c", script, model.model_dump_json()], env=online, check=True)
    return weights.names(model)


def test_hugging_face_gives_what_an_engine_loads_and_then_only_what_is_damaged(
    hugging_face, tmp_path
):
    folder = tmp_path / "weights"
    assert hugging_face.commit in from_hugging_face(folder)
    held = {path.name: path.read_bytes() for path in folder.glob("[!.]*")}
    assert held == model_files() | {"README.md": b"first"}
    (folder / FIRST).write_bytes(held[FIRST][:9])
    hugging_face.fetched.clear()
    from_hugging_face(folder)
    assert hugging_face.fetched == [FIRST] and (folder / FIRST).read_bytes() == held[FIRST]


def test_an_unpinned_hugging_face_model_outlasts_an_edit_of_its_readme(hugging_face, tmp_path):
    first = from_hugging_face(tmp_path / "first")
    hugging_face.commit, hugging_face.files["README.md"] = "b" * 40, b"second"
    second = from_hugging_face(tmp_path / "second")
    assert first[0] == second[0] and (first[1], second[1]) == ("a" * 40, "b" * 40)


def test_the_cpu_model_can_come_from_modelscope(monkeypatch, tmp_path):
    assert profile.load("cpu", "model.source=modelscope").model.revision is None
    assert profile.load("cpu", "model.revision=v2 model.source=modelscope").model.revision == "v2"
    with pytest.raises(Failed, match=r"model\.source=modelscope"):  # the tests are offline
        weights.fetch(Model(source="huggingface", id="lab/toy", dir=tmp_path / "none"))


@pytest.mark.parametrize("by", ["us", "someone else"])
def test_a_folder_with_another_model_is_left_alone(hub, model, tmp_path, by):
    if by == "us":
        weights.fetch(Model(source="miniature", id="mini-weak", dir=model.dir))
    else:
        write_model(tmp_path / "weights", floats=500_000, hidden_size=4096)
    before = snapshot(tmp_path / "weights")
    with pytest.raises(BadInput, match="holds another model"):
        weights.fetch(model)
    assert snapshot(tmp_path / "weights") == before


def test_shards_that_are_there_already_are_taken_only_with_the_hubs_hash(hub, model):
    folder = write_model(Path(model.dir), floats=500_000)
    (folder / FIRST).write_bytes(hub.files[FIRST][:-1] + b"\1")
    before = snapshot(folder)
    with pytest.raises(BadInput, match=f"{FIRST} has another SHA-256"):
        weights.fetch(model)
    assert snapshot(folder) == before
    (folder / FIRST).write_bytes(hub.files[FIRST])
    found = weights.conclude_download(weights.fetch(model))
    assert (found.verdict, found.warnings) == ("passed", []) and "SHA-256" in found.lines[-1]
    assert {name for name, _ in hub.fetched} == {"config.json"}


def test_free_space_is_checked_before_any_transfer(hub, model, monkeypatch):
    monkeypatch.setattr(host, "free_bytes", lambda path: 1_000_000)
    with pytest.raises(Failed, match=r"needs 6\.0 MB more .* only 1\.0 MB is free"):
        weights.fetch(model)
    assert hub.fetched == []


def test_a_stage_judges_the_files_as_they_are_when_it_concludes(tmp_path):
    def verdicts():
        found = weights.conclude_download(receipt), weights.conclude_tree(model, tree)
        return [each.verdict for each in found]

    model = Model(dir=write_model(tmp_path / "weights"), overrides={"hidden_size": 16})
    receipt, tree = weights.fetch(model), weights.build_tree(model)
    assert verdicts() == ["passed", "passed"]
    (tree.path / "config.json").write_text("{}")
    assert verdicts() == ["passed", "failed"]
    (tmp_path / "weights" / FIRST).unlink()
    assert verdicts() == ["failed", "failed"]


def test_a_folder_with_nothing_to_verify_does_not_pass(tmp_path):
    files.write(tmp_path / "empty" / "config.json", "{}")
    assert cli_json("verify", tmp_path / "empty")[0] == 1
    files.write(tmp_path / "empty" / "model.safetensors", shard_bytes([]))
    status, answer = cli_json("verify", tmp_path / "empty")
    assert (status, answer["problems"][0]["message"]) == (1, "holds no tensor")
