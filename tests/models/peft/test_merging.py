import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlhf.errors import UserError
from rlhf.models.loading.source import Source
from rlhf.models.loading.weights import load_language_model
from rlhf.models.packed.hybrids import keep_fla_to_16_bits
from tests.support.exports import assert_sampled_by, load_as_the_card_says
from tests.support.small_runs import train
from tests.support.tiny import VOCAB_SIZE, save_tiny
from tests.support.tiny_multimodal import save_tiny_multimodal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.tensor([[9, 40, 7, 200, 31]])


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_tiny_multimodal(tmp_path_factory.mktemp("qwen"), "qwen3_5")


def save_adapter(folder, base, auto_class=transformers.AutoModelForCausalLM, added_tokens=0, **settings):
    """Returns peft's own model, with every trained weight moved from its start."""
    model = auto_class.from_pretrained(base)
    if added_tokens:
        model.resize_token_embeddings(VOCAB_SIZE + added_tokens, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings)).eval()
    torch.manual_seed(0)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted


def load(folder):
    return load_language_model(Source("model.name", str(folder)), torch.float32)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["q_proj"], "use_dora": True}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [7, 9]}, True),
        ({"target_modules": ["q_proj"], "added_tokens": 3}, True),
    ],
)
def test_an_adapter_on_tied_embeddings_gives_what_peft_gives(settings, stays_tied, tied, tmp_path):
    expected = save_adapter(tmp_path, tied, **settings)(IDS).logits
    model = load(tmp_path)
    torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == stays_tied == model.config.tie_word_embeddings


def test_a_run_from_an_adapter_on_a_tied_head_starts_there_and_writes_both_tables(tied, tmp_path, no_report):
    adapted = save_adapter(tmp_path / "adapter", tied, target_modules=["lm_head"])
    train(str(tmp_path / "adapter"), tmp_path / "run", train__steps=1)
    assert_sampled_by(adapted, tmp_path / "run", step=1)
    model = load_as_the_card_says(tmp_path / "run/model")
    assert not torch.allclose(model.lm_head.weight, model.model.embed_tokens.weight, atol=0.01)


@pytest.mark.parametrize("auto_class", [transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM])
def test_an_adapter_of_a_multimodal_checkpoint_loads_under_either_class_of_it(auto_class, qwen, tmp_path):
    by_peft = save_adapter(tmp_path, qwen, auto_class, target_modules=["q_proj", "qkv", "lm_head"])
    keep_fla_to_16_bits(by_peft)  # transformers 5.17 would call its GPU kernels on a CPU.
    expected = by_peft(IDS).logits
    torch.testing.assert_close(load(tmp_path)(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda weights: {name.replace("layers", "blocks"): one for name, one in weights.items()}, "no place for 4"),
        (lambda weights: dict(sorted(weights.items())[1:]), "lacks 1 of its weights"),
        (lambda weights: {name: one[:1] for name, one in weights.items()}, "size mismatch"),
    ],
)
def test_an_adapter_that_does_not_load_whole_is_refused(spoil, cause, tied, tmp_path):
    save_adapter(tmp_path, tied, target_modules=["q_proj"])
    file = tmp_path / "adapter_model.safetensors"
    save_file(spoil({name: one.clone() for name, one in load_file(file).items()}), file)
    with pytest.raises(UserError, match=f"model.name: the adapter .* does not load whole.*{cause}"):
        load(tmp_path)


def test_a_learned_prompt_is_refused(tied, tmp_path):
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tied), settings).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="cannot be merged"):
        load(tmp_path)
