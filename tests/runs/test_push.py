"""The hub's real client, against a small server that answers the calls of an upload."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from rlhf.cli.main import main
from tests.support import supervised

SHA = "0" * 40


class Hub(BaseHTTPRequestHandler):
    """It has room for one repository. The server holds its `visibility`, which is None until it exists, and `files`."""

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if not hub.visibility:
            self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in self.path:
            self.answer([{"type": "file", "path": name, "size": 1, "oid": SHA} for name in hub.files])
        else:
            self.answer({"id": "me/model", "sha": SHA, "private": hub.visibility == "private"})

    def do_POST(self):
        hub = self.server
        hub.requests.append(self.path)
        body = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        if self.headers["Authorization"] != "Bearer hf_writes":
            self.answer({"error": "This token may only read."}, 403)
        elif self.path == "/api/repos/create":
            status, request = 409 if hub.visibility else 200, body[0]
            hub.visibility = hub.visibility or request.get("visibility") or ["public", "private"][request["private"]]
            self.answer({"url": f"{constants.ENDPOINT}/me/model"}, status)
        elif "/preupload/" in self.path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": file["path"], **how} for file in body[0]["files"]]})
        elif "/commit/" in self.path:
            for line in body:
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            self.answer({"commitUrl": f"{constants.ENDPOINT}/me/model/commit/{SHA}", "commitOid": SHA})
        else:
            self.answer({})

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.visibility, server.files, server.requests = None, {}, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", "hf_writes")
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def trained(tiny_llama, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlhf.tracking.tracker.write_report", lambda *_: None)
        return supervised.run("sft", tiny_llama, tmp_path_factory.mktemp("push") / "run", model__lora__rank=2)


@pytest.fixture
def export(trained, tmp_path):
    return lambda name, *options: main(["export", str(trained), str(tmp_path / name), *options])


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_only_when_asked_and_then_in_private(hub, export, tmp_path):
    assert export("local") == 0 and hub.requests == []
    assert export("adapter", "--adapter", "--push", "me/model") == 0
    assert (hub.visibility, hub.files) == ("private", files_in(tmp_path / "adapter"))

    hub.files["notes.txt"] = b"mine"
    assert export("merged", "--push", "me/model", "--public") == 0
    assert (hub.visibility, hub.files) == ("private", files_in(tmp_path / "merged") | {"notes.txt": b"mine"})


def test_a_public_repository_takes_the_flag(hub, export, tmp_path, caplog):
    assert export("first", "--push", "me/model", "--public") == 0 and hub.visibility == "public"
    hub.files.clear()
    assert export("second", "--push", "me/model") == 2
    assert "exists and is public" in caplog.text and not hub.files and not (tmp_path / "second").exists()


def test_mistakes_lose_nothing(hub, export, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("HF_TOKEN")
    for options in (["--public"], ["--push", "model"], ["--push", "a/b/c"], ["--push", "me/model"]):
        assert export("out", *options) == 2
    assert "hf auth login" in caplog.text and hub.requests == [] and not (tmp_path / "out").exists()

    monkeypatch.setenv("HF_TOKEN", "hf_reads")
    assert export("out", "--push", "me/model") == 1
    assert f"`hf upload me/model {tmp_path / 'out'} --private`" in caplog.text
    assert (tmp_path / "out/model.safetensors").exists()
