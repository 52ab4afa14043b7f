"""The Python functions with models, tokenizers and rows as objects, against the commands with files."""

import copy
import json
import shutil

import datasets
import peft
import pytest
import torch
import transformers

import rlhf
from rlhf.cli.main import main
from rlhf.runs.logs import read_run
from tests.support import supervised
from tests.support.small_runs import PROMPTS, checksum, settings
from tests.support.supervised import ANSWERS, PAIRS, write_rows
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.test_manual import ROOT, code_blocks

pytestmark = pytest.mark.usefixtures("no_report")
SUPERVISED = {"data.shuffle": False, "train.lr": 1e-3, "train.max_grad_norm": None, "log.wandb.mode": "disabled"}


def weights(folder):
    return (folder / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "kind", ["sft", pytest.param("rm", marks=pytest.mark.slow), pytest.param("dpo", marks=pytest.mark.slow)]
)
def test_objects_train_as_files_do_and_stay_as_they_were(kind, tiny_llama, tmp_path):
    rows, model, steps = ANSWERS if kind == "sft" else PAIRS, tiny_model(), []
    before = copy.deepcopy(model)
    run = getattr(rlhf, kind)(
        SUPERVISED | {"run.dir": tmp_path / "objects", "train.steps": 2},
        model=model,
        tokenizer=tiny_tokenizer(),
        data=rows,
        eval_data=datasets.Dataset.from_list(rows),
        callbacks=lambda step, _: steps.append(step),
    )
    files = supervised.run(kind, tiny_llama, tmp_path / "files", rows)
    assert weights(run.folder) == weights(files) and read_run(run.folder).evals == read_run(files).evals
    assert steps == [1, 2] and hasattr(run.model, "score") == (kind == "rm")
    assert model.config.to_dict() == before.config.to_dict()
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_run_from_an_object_goes_on_only_with_the_same_one(tmp_path):
    config = SUPERVISED | {"run.dir": tmp_path / "run", "train.steps": 1}
    given = {"tokenizer": tiny_tokenizer(), "data": write_rows(tmp_path / "rows.jsonl", ANSWERS)}
    with pytest.raises(rlhf.UserError, match="no file"):
        rlhf.sft(config, model=tiny_model(seed=1), **given | {"data": "missing.csv"})
    assert not list((tmp_path / "run").glob("[!.]*"))

    rlhf.sft(config, model=tiny_model(), **given)
    with pytest.raises(rlhf.UserError, match="began with another model"):
        rlhf.sft(config | {"train.steps": 2}, model=tiny_model(seed=1), **given)
    rlhf.sft(config | {"train.steps": 2}, model=tiny_model(), **given)
    assert main(["resume", str(tmp_path / "run"), "train.steps=3"]) == 0
    assert [row["step"] for row in read_run(tmp_path / "run").metrics] == [1, 2, 3]


def test_train_and_evaluate_agree_on_named_sets_with_a_peft_model(tiny_llama, tmp_path, caplog):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    sets = {"rows": ["one", "two"], "file": write_rows(tmp_path / "far.jsonl", ["three", "four"])}
    given = {"eval_data": sets, "rewards": {"mine": checksum}}
    config = settings("replaced", tmp_path / "run", eval__samples=4)
    run = rlhf.train(config, model=model, data=PROMPTS, **given)
    ids, start = torch.tensor([[5, 6, 7]]), transformers.AutoModelForCausalLM.from_pretrained(run.folder / "start")
    torch.testing.assert_close(start(ids).logits, model(ids).logits)

    same = {key: config[key] for key in ("rollout.max_new_tokens", "rollout.stop_ids", "eval.samples")}
    in_process = {"reward.mine.in_process": True}
    before = rlhf.evaluate(same | in_process | {"run.dir": tmp_path / "before"}, model=model, **given)
    after = rlhf.evaluate(in_process | {"run.dir": tmp_path / "after"}, model=run, **given)
    assert after == json.loads((tmp_path / "after/eval.json").read_text())
    for card, row in zip((before, after), read_run(run.folder).evals, strict=True):
        for name in sets:
            assert card["sets"][name]["model"]["reward/mean"]["mean"] == pytest.approx(row[f"eval/{name}/reward/mean"])
    assert main(["resume", str(run.folder)]) == 2 and "call rlhf.train again" in caplog.text


def test_a_users_own_folder_called_start_is_left_alone(tiny_llama, tmp_path):
    own = shutil.copytree(tiny_llama, tmp_path / "start")
    before = {file: file.read_bytes() for file in own.iterdir()}
    with pytest.raises(rlhf.UserError, match="not empty"):
        rlhf.sft(SUPERVISED | {"run.dir": tmp_path}, model=tiny_model(seed=1), tokenizer=tiny_tokenizer(), data=ANSWERS)
    assert {file: file.read_bytes() for file in own.iterdir()} == before


def test_an_adapter_is_saved_as_the_object_computes_or_refused(tiny_llama, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), lora)
    with model.disable_adapter():
        run = rlhf.sft(SUPERVISED | {"run.dir": tmp_path / "run"}, model=model, data=ANSWERS)
    start = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "start")
    torch.testing.assert_close(start.state_dict(), base.state_dict(), rtol=0, atol=0)

    base.add_adapter(lora)  # transformers would save the adapter alone, and no change to the other weights.
    with pytest.raises(rlhf.UserError, match="is no PeftModel"):
        rlhf.sft(SUPERVISED | {"run.dir": tmp_path / "other"}, model=base, data=ANSWERS)


def test_a_tokenizer_replaces_that_of_a_named_model(tiny_llama, tmp_path):
    config = SUPERVISED | {"run.dir": tmp_path / "run", "model.name": tiny_llama}
    run = rlhf.sft(config, tokenizer=tiny_tokenizer(chat=True), data=ANSWERS)
    assert run.tokenizer.chat_template == tiny_tokenizer(chat=True).chat_template


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"model": torch.nn.Linear(1, 1)}, "model must be a transformers or peft model"),
        ({"model": tiny_model()}, "tokenizer is required"),
        ({"model": tiny_model(), "tokenizer": "gpt2"}, "tokenizer must be"),
    ],
)
def test_a_wrong_object_is_refused(given, problem, tmp_path):
    with pytest.raises(rlhf.UserError, match=problem):
        rlhf.sft({"run.dir": tmp_path / "run"}, data=ANSWERS, **given)
    assert not list((tmp_path / "run").iterdir())


def test_the_manuals_chain_of_functions_runs(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (chain,) = [block for block in code_blocks(ROOT / "docs/guides/python.md", "python") if "rlhf.sft" in block]
    names = {"rlhf": rlhf, "brevity": lambda completions, **_: [-len(text) for text in completions]}
    exec(chain.replace("distilbert/distilgpt2", tiny_llama), names)
    assert names["figures"]["names"]["model"] == str(names["aligned"].folder / "model")
    assert names["figures"]["model"]["reward/mean"]["mean"] <= 0
