"""A hub that cannot be reached, played by a local server that hangs up."""

import os
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import datasets
import pytest
from datasets.packaged_modules.text.text import Text

from rlhf.runtime.hub import is_cached
from tests.support.launch import ROOT
from tests.support.tiny import save_tiny

# The hub's client reads its address when it is imported, so this runs in a process of its own.
SCRIPT = """
import huggingface_hub, torch
from rlhf.data.readers.sources import open_source
from rlhf.errors import UserError
from rlhf.models.loading.source import Source
from rlhf.models.loading.tokenizer import load_tokenizer
from rlhf.models.loading.weights import load_language_model

cached = Source("model.name", "owner/cached")
print(type(load_language_model(cached, torch.float32)).__name__, len(load_tokenizer(cached)))
print(open_source("data.train", "owner/cached", None, None)["train"][0]["text"])
for load in (
    lambda: load_language_model(Source("model.name", "owner/absent"), torch.float32),
    lambda: load_tokenizer(Source("critic.name", "owner/absent")),
    lambda: open_source("data.train", "owner/absent", None, None),
):
    try:
        load()
    except UserError as error:
        print(error)
print(huggingface_hub.is_offline_mode())
"""


@pytest.fixture
def dead_hub():
    """Its address, and a list that grows with each connection."""
    connections = []
    with socketserver.TCPServer(("127.0.0.1", 0), lambda *_: connections.append(True)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", connections
        server.shutdown()


def test_what_is_cached_loads_and_the_rest_fails_without_retries(dead_hub, tmp_path):
    address, connections = dead_hub
    repository, commit = tmp_path / "hub/models--owner--cached", "0" * 40
    save_tiny(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    (tmp_path / "rows.txt").write_text("a cached row")
    files = datasets.data_files.DataFilesDict.from_patterns({"train": [str(tmp_path / "rows.txt")]})
    cache = tmp_path / "datasets"
    Text(str(cache), dataset_name="cached", config_id="default", data_files=files, hash=commit).download_and_prepare()
    (cache / "cached").rename(cache / "owner___cached")

    environment = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    model, row, *errors, is_left_offline = done.stdout.splitlines()
    assert (model, row, is_left_offline) == ("LlamaForCausalLM 261", "a cached row", "False")
    assert [error.partition(":")[0] for error in errors] == ["model.name", "critic.name", "data.train"]
    assert all(f"{address} cannot be reached" in error for error in errors)
    assert len(connections) <= 4, "at most one for each model or data set"


def test_a_model_loads_from_the_cache_alone_only_if_all_that_is_read_is_there(tmp_path, monkeypatch):
    commit = "1" * 40
    snapshot = Path(save_tiny(tmp_path / "models--owner--cached/snapshots" / commit, chat=True))
    files, asked = ["README.md", "onnx/config.json", *os.listdir(snapshot)], []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.HfApi.list_repo_files", lambda *_, revision: asked.append(revision) or files)

    assert is_cached("owner/cached", commit) and not is_cached("owner/cached", "main")
    (snapshot / "chat_template.jinja").unlink()
    assert not is_cached("owner/cached", commit)
    assert asked == [commit]
