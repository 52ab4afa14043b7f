"""Whole runs on two simulated GPUs, whose groups refuse the CPU's tensors as NCCL's do."""

import json

import pytest

from tests.gpu.simulating import commands_on_gpus
from tests.gpu.whole_runs import assert_agrees_with_float32, assert_sampler_follows, command, save_model
from tests.support.small_runs import untimed

DDP, FSDP2, LORA = {"train.sharding": "ddp"}, {"train.sharding": "fsdp2"}, {"model.lora.rank": 4}
SAMPLER = {"rollout.processes": 1}
FALLBACKS = ("without", "slower", "plain path")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def launch(commands, card):
    printed = "".join(commands_on_gpus(commands, card=card))
    assert not [line for line in printed.splitlines() if any(word in line for word in FALLBACKS)], printed
    assert printed.count("Device: cuda") >= len(commands)


@pytest.mark.parametrize(
    ("card", "runs"),
    [
        pytest.param("h100", [("train", FSDP2)], id="h100-fsdp2", marks=slow),
        *(
            pytest.param(card, runs, id=f"{card}-{name}", marks=slow)
            for card in ("h100", "a100", "t4")
            for name, runs in {
                "ddp": [("train", DDP | {"algo": "ppo"}), ("train", DDP | LORA), ("sft", DDP | {"data.eval": None})],
                "fsdp2-more": [
                    ("train", FSDP2 | {"algo": "ppo", "train.offload_frozen": True}),
                    ("train", FSDP2 | LORA | {"algo": "rloo"}),
                    ("dpo", FSDP2 | {"data.eval": None}),
                ],
                "sampler": [("train", SAMPLER), ("train", SAMPLER | LORA)],
            }.items()
        ),
    ],
)
def test_two_gpus_take_the_fast_path_and_agree_with_float32(card, runs, model, tmp_path):
    folders = [tmp_path / f"run-{number}" for number in range(len(runs))]
    launch(
        [command(kind, model, folder, settings) for (kind, settings), folder in zip(runs, folders, strict=True)], card
    )
    for (kind, settings), folder in zip(runs, folders, strict=True):
        assert_agrees_with_float32(kind, model, folder, settings)
        if kind == "train":
            assert json.loads((folder / "run.json").read_text())["sampler"] == "engine"
            assert_sampler_follows(folder)


@slow
@pytest.mark.parametrize("settings", [FSDP2, SAMPLER | {"rollout.lag": 1}], ids=["fsdp2", "lag"])
def test_a_resumed_run_is_the_unbroken_one(settings, model, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    commands = [
        command("train", model, whole, settings | {"train.steps": 3}),
        command("train", model, broken, settings),
        ["resume", str(broken), "train.steps=3"],
    ]
    launch(commands, "h100")
    assert untimed(whole) == untimed(broken)
    assert (whole / "model/model.safetensors").read_bytes() == (broken / "model/model.safetensors").read_bytes()
