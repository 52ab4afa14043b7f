"""Whole runs through the real command on one simulated GPU. A feature that runs on a GPU has a case here."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import transformers

from tests.gpu.simulating import on_gpu, run_command
from tests.gpu.whole_runs import (
    SHAPE,
    assert_agrees_with_float32,
    assert_sampler_follows,
    assert_took_the_fast_path,
    command,
    save_model,
)
from tests.support.launch import ROOT
from tests.support.small_runs import untimed
from tests.support.supervised import LABELLED, read_rows, write_rows
from tests.support.vision import picture, picture_rows, tiny_vlm

ESTIMATORS = ("grpo", "ppo", "rloo", "reinforce_pp")
RECIPES = sorted({path.stem for path in (ROOT / "configs/algo").glob("*.yaml")} - {*ESTIMATORS, "distill"})
LORA = {"model.lora.rank": 4}
EPISODES = {"env.path": "tests.rollout.episodes.worlds:Walk", "env.max_turns": 2}
PRECISIONS = {"h100": "bf16", "a100": "bf16", "t4": "fp16"}
slow = pytest.mark.slow


def case(name, settings, card="h100", in_ci=False):
    return pytest.param(settings, card, id=f"{card}-{name}", marks=() if in_ci else slow)


CASES = [
    *(case(algo, {"algo": algo}, in_ci=algo == "ppo") for algo in ESTIMATORS),
    case("lora", LORA),
    *(case(recipe, {"algo": recipe}) for recipe in RECIPES),
    *(case(precision, {"train.precision": precision}) for precision in ("fp16", "fp32")),
    case("ppo-lora", LORA | {"algo": "ppo"}),
    case("episodes", EPISODES),
    case("ppo-episodes", EPISODES | {"algo": "ppo"}),
    case("entropy", {"algo.loss.entropy_coef": 0.1, "rollout.temperature": 0.7}),
    case("checkpointing", {"algo": "ppo", "train.activation_checkpointing": True, "train.offload_frozen": True}),
    *(case(algo, {"algo": algo}, "a100") for algo in ESTIMATORS),
    case("lora", LORA, "a100"),
    case("episodes", EPISODES, "a100"),
    *(case(algo, {"algo": algo}, "t4", in_ci=algo == "grpo") for algo in ESTIMATORS),
    case("lora", LORA, "t4"),
    case("fp32", {"train.precision": "fp32"}, "t4"),
    case("episodes", EPISODES, "t4"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), chat=True)


def check_training(model, folder, settings, run=run_command, compiles=True, **device):
    outcome = on_gpu(run, command("train", model, folder, settings), **device)
    assert_took_the_fast_path(outcome, compiles=compiles)
    assert_sampler_follows(folder)
    assert_agrees_with_float32("train", model, folder, settings)


def recorded(folder):
    record = json.loads((folder / "run.json").read_text())
    return record["device"], record["precision"], record["sampler"]


@pytest.mark.parametrize(("settings", "card"), CASES)
def test_training_takes_the_fast_path_and_agrees_with_float32(settings, card, model, tmp_path):
    check_training(model, tmp_path / "run", settings, card=card)
    assert recorded(tmp_path / "run") == ("cuda", settings.get("train.precision", PRECISIONS[card]), "engine")


@slow
@pytest.mark.parametrize(
    ("model_type", "settings"), [("qwen2", LORA), ("qwen3", {}), ("gemma3_text", {}), ("mistral", {}), ("gpt2", LORA)]
)
def test_other_families(model_type, settings, tmp_path):
    shape = {"gpt2": {"n_head": 2}, "mistral": {"sliding_window": 8}}.get(model_type, {})
    check_training(save_model(tmp_path / "model", model_type, **shape), tmp_path / "run", settings)


@slow
@pytest.mark.parametrize(("family", "settings"), [("gemma3", {}), ("qwen3_vl_stills", {"model.train_vision": True})])
def test_pictures(family, settings, tmp_path):
    # They differ in their tokens, since the CPU's run finds what was sampled by those.
    rows = picture_rows([[picture(0), "What?"], ["Or ", picture(1, (24, 40))]])
    settings = settings | {"data.train": write_rows(tmp_path / "pictures.jsonl", rows)}
    check_training(tiny_vlm(family, **SHAPE), tmp_path / "run", settings)


@slow
def test_inductors_own_kernels(model, tmp_path):
    check_training(model, tmp_path / "run", LORA, compiles=False, compiler="inductor")


@slow
@pytest.mark.parametrize("form", ["sampled", "vocabulary"])
def test_distillation(form, model, tmp_path):
    teacher = save_model(tmp_path / "teacher", chat=True, seed=1)
    check_training(model, tmp_path / "run", {"algo": "distill", "teacher.name": teacher, "algo.distill.form": form})


@slow
@pytest.mark.parametrize("offloads", [False, True])
def test_a_reward_model(offloads, tmp_path):
    classifier = {"auto_class": transformers.AutoModelForSequenceClassification, "num_labels": 1}
    model, scorer = save_model(tmp_path / "model"), save_model(tmp_path / "scorer", **classifier)
    check_training(model, tmp_path / "run", {"reward.model.name": scorer, "train.offload_frozen": offloads})


@slow
@pytest.mark.parametrize("card", PRECISIONS)
@pytest.mark.parametrize(
    ("kind", "settings"), [("sft", {}), ("sft", LORA), ("rm", {}), ("dpo", {}), ("dpo", LORA | {"dpo.loss": "kto"})]
)
def test_supervised_objectives(kind, settings, card, tmp_path):
    model, folder = save_model(tmp_path / "model"), tmp_path / "run"
    if settings.get("dpo.loss") == "kto":
        settings = settings | dict.fromkeys(("data.train", "data.eval"), write_rows(tmp_path / "kto.jsonl", LABELLED))
    settings = settings | {"data.eval": None}
    assert_took_the_fast_path(on_gpu(run_command, command(kind, model, folder, settings), card=card), samples=False)
    assert_agrees_with_float32(kind, model, folder, settings)


@slow
@pytest.mark.parametrize(
    ("settings", "card"), [({"algo": "ppo"}, "h100"), (LORA | {"rollout.lag": 1}, "a100"), ({"algo": "rloo"}, "t4")]
)
def test_a_resumed_run_is_the_unbroken_one(settings, card, model, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    commands = [
        command("train", model, whole, settings),
        command("train", model, broken, settings | {"train.steps": 1}),
        ["resume", str(broken), "train.steps=2"],
    ]
    for arguments in commands:
        assert_took_the_fast_path(on_gpu(run_command, arguments, card=card))
    assert untimed(whole) == untimed(broken)
    assert (whole / "model/model.safetensors").read_bytes() == (broken / "model/model.safetensors").read_bytes()


@slow
def test_the_commands_that_read_a_run(model, tmp_path):
    run, answers = tmp_path / "run", tmp_path / "answers.jsonl"
    training = command("train", model, run, LORA | {"data.eval": str(tmp_path / "held-out.jsonl")})
    write_rows(tmp_path / "held-out.jsonl", [{"prompt": "c"}, {"prompt": "d"}])
    commands = [
        training,
        ["check", *command("train", model, tmp_path / "checked")[1:]],
        ["eval", str(run / "checkpoints/step-000002"), f"run.dir={tmp_path / 'eval'}"],
        ["generate", str(run), f"generate.output={answers}"],
    ]
    for arguments in commands:
        outcome = on_gpu(run_command, arguments)
        assert outcome.exit_code == 0 and outcome.counts["replays"] > 0, outcome.messages
    assert read_rows(Path(answers))


def with_a_cpu_tensor(arguments):
    with patch("rlhf.training.rl.replay_buffer.to_device", lambda values, *_: values):
        return run_command(arguments)


def with_a_stale_address(arguments):
    from rlhf.sampling.engine.fused.decoder_layer import FusedNorm

    load = FusedNorm.load

    def load_to_a_new_address(norm, device):
        vars(norm).pop("norm", None)
        load(norm, device)

    with patch.object(FusedNorm, "load", load_to_a_new_address):
        return run_command(arguments)


def with_a_wait_in_a_graph(arguments):
    from rlhf.models.lm_head import LmHead

    products = LmHead.products
    with patch.object(LmHead, "products", lambda head, hidden: products(head, hidden + 0 * hidden.max().item())):
        return run_command(arguments)


def reporting_errors(fault, arguments):
    """An error that left `on_gpu` would cost the next test a new process."""
    try:
        return fault(arguments).warnings
    except RuntimeError as error:
        return [str(error)]


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        pytest.param(with_a_cpu_tensor, "same device", marks=slow),
        pytest.param(with_a_stale_address, "illegal memory access", marks=slow),
        (with_a_wait_in_a_graph, "without CUDA graphs"),
    ],
)
def test_a_planted_fault_ends_in_an_error_or_a_fallback(fault, complaint, model, tmp_path):
    arguments = command("train", model, tmp_path / "run", {"train.steps": 1, "model.compile": False})
    assert complaint in " ".join(on_gpu(reporting_errors, fault, arguments))
