"""Against the real vLLM, where it is installed. Each start of it takes most of a minute."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import httpx
import pytest

from rlhf.errors import TrainingError, UserError
from rlhf.sampling.base import SamplingParams
from rlhf.sampling.stopping import StopRule
from tests.sampling.vllm import checks
from tests.sampling.vllm.checks import Trainer
from tests.sampling.vllm.commands import SMALL, arguments, gaps
from tests.support.launch import ROOT, finish, free_port, launch_commands
from tests.support.small_runs import train
from tests.support.tiny import save_tiny, tiny_model

pytestmark = [pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM"), pytest.mark.usefixtures("no_report")]

# vLLM's kernels take no smaller heads. A tied output layer is the weight that an update most easily misses.
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "tie_word_embeddings": True}
LONG_PROMPTS = [[7], list(range(20, 170))]  # The prefix cache holds only whole blocks, of 128 tokens on a CPU.
ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its generation config would change every sample."""
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, **SHAPE)
    settings = {"do_sample": True, "top_k": 2, "repetition_penalty": 2.0, "max_new_tokens": 5, "eos_token_id": [0, 9]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return str(folder)


@contextmanager
def serving(model, *flags):
    """Yields the URL, and a function that kills the server."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--dtype", "float32", "--enforce-eager", *flags]
    environment = os.environ | ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    process = subprocess.Popen(command, env=environment, cwd=ROOT, start_new_session=True)

    def kill():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    url = f"http://127.0.0.1:{port}"
    try:
        while not is_ready(url):
            assert process.poll() is None, "vllm serve ended"
            time.sleep(1)
        yield url, kill
    finally:
        kill()


def is_ready(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


@pytest.fixture(scope="module")
def url(model):
    with serving(model, "--logprobs-mode", "processed_logprobs", "--enable-lora") as (address, _):
        yield address


@pytest.fixture(params=["server", "colocated"])
def where(request):
    return {"url": request.getfixturevalue("url")} if request.param == "server" else {}


def test_updates_stop_strings_and_seeds(where):
    trainer = Trainer(tiny_model(seed=1, **SHAPE), SamplingParams(checks.STOP, 0.7), **where)
    checks.check_updates(trainer, LONG_PROMPTS)
    checks.check_stop_strings(trainer)
    checks.check_seeds(trainer)
    trainer.sampling = SamplingParams(checks.STOP, 0.0)
    trainer.check_samples(StopRule(20))


def test_adapters(where):
    where = where or {"kwargs": {"enable_lora": True}}
    checks.check_updates(Trainer(tiny_model(seed=2, **SHAPE), lora_rank=2, **where), LONG_PROMPTS)


def test_truncation(where):
    Trainer(tiny_model(**SHAPE), SamplingParams(checks.STOP, 1.0, top_k=3), **where).check_samples()


def test_one_small_update_is_seen(where):
    trainer = Trainer(tiny_model(**SHAPE), **where)
    trainer.sample()
    trainer.update(1e-6)
    trainer.sample()
    assert trainer.sampler._proof.is_complete


def test_a_server_of_another_model_and_a_long_completion_are_refused(url):
    with pytest.raises(UserError, match="hidden_size is 64"):
        Trainer(tiny_model(), url=url)
    with pytest.raises(UserError, match="--max-model-len"):
        Trainer(tiny_model(**SHAPE), url=url).sample(StopRule(300))


def test_a_killed_server_leaves_a_run_that_resumes(model, url, tmp_path):
    keys = SMALL | {"train__steps": 3}
    with serving(model) as (doomed, kill), pytest.raises(TrainingError, match="does not answer"):
        train(model, tmp_path, callbacks=[lambda *_: kill()], rollout__vllm__url=doomed, **keys)
    train(model, tmp_path, rollout__vllm__url=url, **keys)
    assert len(gaps(tmp_path)) == 3 and max(gaps(tmp_path)) < 1e-3


def test_two_processes_with_a_vllm_each(model, tmp_path):
    cases = {"sharded": {"train__sharding": "fsdp2"}, "apart": {"rollout__processes": 1}}
    commands = [["train", *arguments(model, tmp_path / name, **keys)] for name, keys in cases.items()]
    finish(launch_commands(commands, processes=2))
    for name in cases:
        assert len(gaps(tmp_path / name)) == 2 and max(gaps(tmp_path / name)) < 1e-3
