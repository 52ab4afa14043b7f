"""Whole commands with vLLM as the sampler, against the small stand-ins."""

import json

import pytest

from rlhf.cli.main import main
from rlhf.errors import TrainingError
from tests.rollout.episodes.playing import WORLDS, play
from tests.sampling.vllm.commands import SMALL, arguments, gaps
from tests.support.launch import run_commands
from tests.support.small_runs import dump, train
from tests.support.tiny import save_tiny

pytestmark = pytest.mark.usefixtures("no_report")


def tokens(folder, step):
    return [record["completion_ids"] for record in dump(folder, step)]


def test_a_server_that_dies_leaves_a_run_that_resumes(serve, llms, tiny_llama, tmp_path):
    whole = train(tiny_llama, tmp_path / "whole", **SMALL, train__steps=3).folder  # In the trainer's process.
    assert json.loads((whole / "run.json").read_text())["sampler"] == "vllm"

    server, folder = serve(), tmp_path / "cut"
    keys = SMALL | {"train__steps": 3}
    with pytest.raises(TrainingError, match=r"does not answer.*rlhf resume"):
        train(tiny_llama, folder, callbacks=[lambda *_: server.stop()], rollout__vllm__url=server.url, **keys)
    assert len(gaps(folder)) == 1
    train(tiny_llama, folder, rollout__vllm__url=serve().url, **keys)
    assert tokens(folder, 3) == tokens(whole, 3)
    assert len(gaps(folder)) == 3 and max(gaps(folder) + gaps(whole)) < 1e-4


def test_episodes(serve, tmp_path):
    model = save_tiny(tmp_path / "chat", chat=True)
    keys = SMALL | {"env__path": f"{WORLDS}:Walk", "rollout__vllm__url": serve(model).url, "rollout__group_size": 2}
    run = play(model, tmp_path / "run", **keys)
    assert max(record["turns"] for record in dump(run.folder, 2)) > 1
    assert max(gaps(run.folder)) < 1e-4


def test_check_and_eval(serve, tiny_llama, tmp_path, capsys):
    server, run = serve(), tmp_path / "run"
    given = arguments(tiny_llama, run, rollout__vllm__url=server.url, rollout__group_size=2, data__holdout=2)
    assert main(["check", *given]) == 0
    assert main(["train", *given, "train.steps=1", "eval.temperature=0"]) == 0

    # The run's server may be busy with the run, so `rlhf eval` takes it only if asked.
    reloads = server.engine.reloads
    assert main(["eval", str(run), f"run.dir={tmp_path / 'builtin'}"]) == 0
    assert server.engine.reloads == reloads
    vllm = ["rollout.engine=vllm", f"rollout.vllm.url={server.url}"]
    assert main(["eval", str(run), f"run.dir={tmp_path / 'vllm'}", *vllm]) == 0
    assert server.engine.reloads == reloads + 1
    answers = [(tmp_path / name / "completions.jsonl").read_text() for name in ("builtin", "vllm")]
    assert answers[0] == answers[1]  # Both are greedy.


@pytest.mark.slow
def test_two_processes_share_one_server(serve, tiny_llama, tmp_path):
    server = serve(max_lora_rank=8)
    cases = {"weights": {}, "adapter": {"model__lora__rank": 2}}
    two = []
    for name, keys in cases.items():
        keys = keys | {"rollout__vllm__url": server.url}
        assert main(["train", *arguments(tiny_llama, tmp_path / f"one-{name}", **keys)]) == 0
        two.append(["train", *arguments(tiny_llama, tmp_path / f"two-{name}", **keys, train__sharding="fsdp2")])
    reloads = server.engine.reloads
    run_commands(2, two)
    assert server.engine.reloads == 2 * reloads
    for name in cases:
        assert tokens(tmp_path / f"two-{name}", 2) == tokens(tmp_path / f"one-{name}", 2)
        assert max(gaps(tmp_path / f"two-{name}")) < 1e-4


@pytest.mark.parametrize(
    ("keys", "way_out"),
    [
        (["rollout.vllm.url=http://127.0.0.1:1", "rollout.engine=builtin"], "needs rollout.engine=vllm"),
        (["rollout.vllm.url=127.0.0.1:1"], "must look like"),
        (["rollout.vllm.url=http://127.0.0.1:1", "rollout.vllm.kwargs.seed=1"], "as flags"),
        (["rollout.vllm.kwargs.tensor_parallel_size=2"], "--tensor-parallel-size"),
        (["rollout.vllm.kwargs.logprobs_mode=raw_logits"], "set by the trainer"),
        (["eval.temperature=3"], "eval.temperature: vLLM samples at"),
    ],
)
def test_keys_that_cannot_work(tiny_llama, tmp_path, capsys, keys, way_out):
    assert main(["train", *arguments(tiny_llama, tmp_path / "run"), *keys]) == 2
    assert way_out in " ".join(capsys.readouterr().err.split())
