import json

import peft
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

from rlhf.cli.main import main
from rlhf.config.schema.rewards import ModelSource
from rlhf.config.schema.train import ComputeConfig
from rlhf.models.loading.source import Source
from rlhf.models.loading.weights import load_value_model
from rlhf.runs.checkpoint.store import read_checkpoint
from rlhf.runs.export.model import write_model
from rlhf.runtime.precision import rounded
from rlhf.runtime.runtime import Runtime
from rlhf.types import Prompt
from tests.rewards.helpers import answered, completion, rewards, totals
from tests.support import oracle
from tests.support.exports import assert_sampled_by, export, load_as_the_card_says
from tests.support.small_runs import dump, train
from tests.support.supervised import PAIRS, held_out_scores, pair_texts, plain_scores, run, save_encoder
from tests.support.tiny import save_tiny

pytestmark = pytest.mark.usefixtures("no_report")
# Saving refuses a temperature without do_sample, and published models have such settings.
GENERATION = {"eos_token_id": [0, 4], "temperature": 0.6, "do_sample": False, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    base = save_tiny(root / "base", tie_word_embeddings=True)
    (root / "base/generation_config.json").write_text(json.dumps(GENERATION))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlhf.tracking.tracker.write_report", lambda *_: None)
        train(base, root / "run", model__lora__rank=2, train__lr=1e-2, checkpoint__every=1)
    return root / "run"


def test_a_checkpoint_s_own_choice_of_adapted_layers_counts_and_not_today_s(lora_run, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.models.peft.lora._chosen_layers", lambda *_: ["model.layers.0.mlp.up_proj"])
    output = export(lora_run, tmp_path / "out")
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (output, lora_run / "model")))


@pytest.mark.parametrize("flags", [[], ["--adapter"]])
def test_an_exported_checkpoint_gives_the_trained_policys_log_probabilities(flags, lora_run, tmp_path):
    output = export(lora_run / "checkpoints/step-000001", tmp_path / "out", *flags)
    assert (output / "adapter_config.json").exists() == bool(flags)
    model = transformers.AutoModelForCausalLM.from_pretrained(output)
    rows = dump(lora_run, 2)  # Sampled by the policy of step 1.
    for row in rows:
        found = oracle.logprobs(model, row["prompt_ids"], row["completion_ids"])
        assert found.tolist() == pytest.approx(row["logprobs"], abs=1e-4)
    assert_sampled_by(load_as_the_card_says(output), lora_run, step=2)
    assert rows[0]["logprobs"] != pytest.approx(rows[0]["ref_logprobs"], abs=1e-2)


def test_a_run_exports_in_the_dtype_asked_for_with_its_generation_config_and_a_card(lora_run, tmp_path):
    output = export(lora_run, tmp_path / "out", "--dtype", "bfloat16")
    found, final = (load_file(folder / "model.safetensors") for folder in (output, lora_run / "model"))
    assert found.keys() == final.keys()
    assert all(torch.equal(found[name], rounded(final[name], torch.bfloat16)) for name in final)
    assert transformers.AutoModelForCausalLM.from_pretrained(output).dtype == torch.bfloat16
    generation = transformers.GenerationConfig.from_pretrained(output)
    assert {name: getattr(generation, name) for name in GENERATION} == GENERATION
    card = (output / "README.md").read_text()
    assert "2 steps of reinforcement learning (grpo)" in card and "rank 2, merged in" in card


@pytest.mark.parametrize("save_base", [save_tiny, save_encoder])
def test_a_lora_reward_model_keeps_its_head_and_scores_as_in_training(save_base, tmp_path):
    folder = run("rm", save_base(tmp_path / "base"), tmp_path / "run", model__lora__rank=2, train__lr=1e-2, seed=3)
    expected = held_out_scores(folder)
    merged, adapter = export(folder, tmp_path / "merged"), export(folder, tmp_path / "adapter", "--adapter")
    for scores in (
        plain_scores(folder / "model", pair_texts()),
        plain_scores(merged, pair_texts()),
        plain_scores(adapter, pair_texts(), peft.AutoPeftModelForSequenceClassification, num_labels=1, pad_token_id=0),
    ):
        assert torch.allclose(scores, expected, atol=1e-4)
    if Version(transformers.__version__) >= Version("5.27"):  # 5.17's own loader leaves out an adapter's head.
        scores = plain_scores(adapter, pair_texts(), num_labels=1, pad_token_id=0)
        assert torch.allclose(scores, expected, atol=1e-4)
    if save_base is save_tiny:
        critics = [load_value_model(Source("critic.name", str(one)), torch.float32) for one in (adapter, merged)]
        torch.testing.assert_close(critics[0].state_dict(), critics[1].state_dict())
    groups = [
        answered(draw, Prompt(pair["prompt"], "", "", []), [completion(pair["chosen"]), completion(pair["rejected"])])
        for draw, pair in enumerate(PAIRS)
    ]
    with rewards({"model": ModelSource(name=str(adapter))}, runtime=Runtime(ComputeConfig())) as built:
        assert totals(built, *groups) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("broken", "stand_in", "whose"),
    [
        ("peft.PeftModel.merge_and_unload", lambda model: model.base_model.unload(), "checkpoint"),
        ("rlhf.runs.checkpoint.rebuild._assign", lambda *_: {}, "trainer"),
    ],
)
def test_an_export_that_is_another_model_fails_and_is_set_aside(broken, stand_in, whose, lora_run, tmp_path, caplog):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(broken, stand_in, raising=False)
        assert main(["export", str(lora_run), str(tmp_path / "out")]) == 1
    assert f"log-probabilities differ from the {whose}'s" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["out.failed-check"]


def test_an_adapter_s_card_loads_where_to_stop(lora_run, tmp_path):
    adapter = export(lora_run, tmp_path / "out", "--adapter")
    (adapter / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    assert load_as_the_card_says(adapter).generation_config.eos_token_id == [0, 7]


def test_a_16_bit_trainer_s_noise_does_not_cost_a_run_its_model(lora_run, tmp_path, caplog):
    weights, state = read_checkpoint(lora_run)
    state["probe"] |= {"values": [value + 0.3 for value in state["probe"]["values"]], "is_exact": False}
    write_model(tmp_path / "out", weights, state)
    assert (tmp_path / "out/model.safetensors").exists() and "differ from the trainer's by 0.3" in caplog.text


def test_mistakes_exit_with_2_and_write_nothing(tiny_llama, tmp_path, caplog):
    folder, output = run("sft", tiny_llama, tmp_path / "run"), tmp_path / "out"

    def refusal(*arguments):
        caplog.clear()
        assert main(["export", *map(str, arguments)]) == 2 and not output.exists()
        return caplog.text

    assert "not a LoRA adapter" in refusal(folder, output, "--adapter")
    assert "already exists" in refusal(folder, folder / "model")
    assert "neither a run's folder nor a checkpoint" in refusal(tiny_llama, output)
    (folder / "checkpoints/step-000002/model-weights-000.safetensors").write_bytes(b"torn")
    assert "is damaged" in refusal(folder, output)
