import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from rlhf.chat.template import ChatTemplate
from rlhf.memory.sizes import ModelSizes
from rlhf.models.loading.source import Source
from rlhf.models.loading.tokenizer import load_tokenizer
from rlhf.models.loading.weights import load_language_model
from rlhf.runs.migrations import current_name
from tests.support import oracle
from tests.support.exports import assert_sampled_by, export, load_as_the_card_says
from tests.support.small_runs import dump, train
from tests.support.supervised import held_out_scores, pair_texts, run
from tests.support.tiny import CHAT_TEMPLATE, tiny_tokenizer
from tests.support.tiny_multimodal import FAMILIES, PROCESSOR, save_tiny_multimodal

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("multimodal")
    return {family: save_tiny_multimodal(root / family, family) for family in FAMILIES}


def is_text(name):
    return any(part in name for part in ("language_model", "text_model", "lm_head"))


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_text_half_is_loaded_and_counted_and_it_computes_what_the_whole_does(family, checkpoints):
    source = Source("model.name", checkpoints[family])
    model = load_language_model(source, torch.float32)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(source.name)
    assert dict(model.named_parameters()).keys() == {name for name, _ in whole.named_parameters() if is_text(name)}
    assert ModelSizes.of(source).weights == model.num_parameters() < whole.num_parameters()
    ids = torch.tensor([[5, 6, 7, 8]])
    torch.testing.assert_close(model.get_output_embeddings()(model.base_model(input_ids=ids)[0]), whole(ids).logits)


@pytest.mark.parametrize("family", ["gemma3", "smolvlm"])
def test_a_run_writes_the_class_the_names_and_the_towers_that_it_was_given(family, checkpoints, tmp_path):
    start, folder = Path(checkpoints[family]), tmp_path / "run"
    train(str(start), folder, train__steps=1)
    assert json.loads((folder / "run.json").read_text())["sampler"] == "engine"
    before, after = (load_file(model / "model.safetensors") for model in (start, folder / "model"))
    assert {name for name in before if not torch.equal(before[name], after[name])} == set(filter(is_text, after))
    classes = [json.loads((model / "config.json").read_text())["architectures"] for model in (start, folder / "model")]
    assert classes[0] == classes[1]
    assert json.loads((folder / "model/preprocessor_config.json").read_text()) == PROCESSOR


@pytest.mark.parametrize(
    ("family", "algo"), [("qwen3_5", "grpo"), pytest.param("llama4", "ppo", marks=pytest.mark.slow)]
)
def test_an_adapter_goes_onto_the_original(family, algo, checkpoints, tmp_path):
    folder = tmp_path / "run"
    train(checkpoints[family], folder, algo=algo, model__lora__rank=4, train__lr=1e-2, checkpoint__every=1)
    adapter = export(folder / "checkpoints/step-000001", tmp_path / "adapter", "--adapter")
    model = load_as_the_card_says(adapter)
    assert type(model.get_base_model()).__name__.endswith("ForConditionalGeneration")
    assert_sampled_by(model, folder, step=2)
    assert type(peft.AutoPeftModelForCausalLM.from_pretrained(adapter).get_base_model()) is type(model.get_base_model())
    with model.disable_adapter():
        row = dump(folder, 2)[0]
        untrained = oracle.logprobs(model, row["prompt_ids"], row["completion_ids"])
        assert untrained.tolist() != pytest.approx(row["logprobs"], abs=1e-2)


def test_a_reward_model_keeps_its_tower_too(checkpoints, tmp_path):
    folder = run("rm", checkpoints["gemma3"], tmp_path / "run", model__lora__rank=2, train__lr=1e-2)
    model = load_as_the_card_says(export(folder, tmp_path / "adapter", "--adapter"))
    scores = [model(**tiny_tokenizer()(text, return_tensors="pt")).logits.item() for text in pair_texts()]
    assert scores == pytest.approx(held_out_scores(folder).tolist(), abs=1e-4)
    assert any("vision_tower" in name for name in load_file(folder / "model/model.safetensors"))


def test_the_shorter_names_in_a_checkpoint_of_the_first_release_find_their_weights():
    qwen, llama = "model.model.language_model.norm.weight", "model.language_model.model.norm.weight"
    for name in (qwen, llama):
        assert current_name("model.model.norm.weight", {name}) == name


def test_a_template_that_takes_only_parts_gets_them():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    assert ChatTemplate(tokenizer, {}).render([{"role": "user", "content": "Hello"}]) == "Hello"


def test_a_template_that_only_the_processor_has_is_found(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert load_tokenizer(Source("model.name", str(tmp_path))).chat_template == CHAT_TEMPLATE
