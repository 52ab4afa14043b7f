"""Wherever a small update meets 16-bit weights, what was learned has to arrive."""

import copy
import random
import string

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from rlhf.cli.main import main
from rlhf.config.schema.model import LoraConfig, ModelConfig
from rlhf.errors import TrainingError
from rlhf.models.loading.source import Source
from rlhf.models.loading.weights import load_language_model, weights_fingerprint
from rlhf.models.peft.lora import add_lora, lora_layers, trial_adapter, without_lora
from rlhf.models.peft.quantization import quantize
from rlhf.models.policy import Policy
from rlhf.runtime import precision
from rlhf.sampling.engine.fused import modules
from rlhf.sampling.vllm.weights import gather_weights
from rlhf.sampling.weights import effect_share
from scripts.learned_share import measuring
from tests.support.small_runs import dump, train, untimed
from tests.support.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.training.marks import slow

pytestmark = pytest.mark.usefixtures("no_report")

WIDE = {"hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
"""The effect of rounding on a share falls with the number of weights."""
SMALL = 2**-12
BF16 = {"train__precision": "bf16"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Stored in bf16, as most models are. Rounding to the nearest loses half or more of its first update."""
    folder = tmp_path_factory.mktemp("base")
    tiny_model(**WIDE, initializer_range=0.003).bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def low_tokens(completion_ids, **_):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]


def matrices(weights):
    return torch.cat([weights[name].detach().float().flatten() for name in sorted(weights) if "_proj.weight" in name])


def stored(folder):
    return matrices(load_file(f"{folder}/model.safetensors"))


def loaded(folder, dtype):
    return matrices(load_language_model(Source("model.name", str(folder)), dtype).state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("rank", [16, 0])
def test_sampler_and_trainer_hold_what_was_learned_at_the_default_rate(rank, base, tmp_path):
    settings = {"model__lora__rank": rank, "train__lr": None, "train__steps": 30, "rollout__stop_ids": []}
    rng = random.Random(0)
    prompts = ["".join(rng.choices(string.printable, k=6)) for _ in range(128)]
    with measuring(steps=(1, 10, 30), sequences=len(prompts)) as shares:
        train(base, tmp_path, low_tokens, prompts, **settings, **BF16, algo__kl__coef=0)
    found = [estimate.share for step in (1, 10, 30) for estimate in shares[step].values()]
    assert found == pytest.approx([1] * 12, abs=0.05)


@pytest.mark.parametrize(
    ("model_type", "settings", "bits"),
    [("qwen2", WIDE, None), slow("gpt2", {"n_embd": 512, "n_layer": 1}, None), slow("qwen2", WIDE, "4bit")],
)
def test_the_trainers_layer_keeps_a_small_adapter_and_has_pefts_gradients(model_type, settings, bits):
    model = tiny_model(model_type, **settings).bfloat16()
    add_lora(model, LoraConfig(rank=4), seed=0)
    layer = next(iter(lora_layers(model).values()))
    layer.base_layer.bias.data.normal_()
    if bits:
        quantize(model, bits, torch.device("cpu"))
    inputs = torch.randn(1, 1024, 512).bfloat16().requires_grad_()
    weights = [inputs, *(weight for weight in layer.parameters() if weight.requires_grad)]

    def results(forward):
        with torch.autocast("cpu", torch.bfloat16):
            output = forward(layer, inputs).float()
            with without_lora(model):
                change = output - forward(layer, inputs)
        return change, torch.autograd.grad(output.square().sum(), weights)

    with trial_adapter(model, SMALL):
        expected = layer.lora_B["default"](layer.lora_A["default"](inputs.float())) * layer.scaling["default"]
        (ours, gradients), (pefts, pefts_gradients) = map(
            results, (type(layer).forward, peft.tuners.lora.Linear.forward)
        )
    assert effect_share(pefts, expected) < 0.5
    assert effect_share(ours, expected) == pytest.approx(1, abs=0.05)
    for gradient, pefts_gradient in zip(gradients, pefts_gradients, strict=True):
        assert (gradient - pefts_gradient).norm() < 0.02 * pefts_gradient.norm()


def test_an_export_in_16_bits_and_a_float32_one_loaded_in_them_keep_it(base, tmp_path):
    train(base, tmp_path / "run", train__lr=None, train__steps=1, **BF16)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "narrow"), "--dtype", "bfloat16"]) == 0
    start, trained = stored(base), stored(tmp_path / "run/model")
    assert effect_share(trained.bfloat16() - start, trained - start) < 0.5
    for narrow in (stored(tmp_path / "narrow"), loaded(tmp_path / "run/model", torch.bfloat16)):
        assert effect_share(narrow - start, trained - start) == pytest.approx(1, abs=0.05)


def test_a_starting_adapter_and_vllms_copy_keep_it(base, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = add_lora(model, LoraConfig(rank=4), seed=0)
    with trial_adapter(model, SMALL):
        adapted.save_pretrained(tmp_path)
        pieces = gather_weights(Policy(model), torch.bfloat16, merge_lora=True)
        for_vllm = matrices({name: weight for piece in pieces for name, weight in piece.items()})
        exact = matrices(copy.deepcopy(adapted).merge_and_unload().state_dict())
    start = stored(base)
    assert effect_share(exact.bfloat16() - start, exact - start) < 0.5
    to_quantize = load_language_model(Source.of(ModelConfig(str(tmp_path), quantize="4bit")), torch.bfloat16)
    for narrow in (for_vllm, loaded(tmp_path, torch.bfloat16), matrices(to_quantize.state_dict())):
        assert effect_share(narrow - start, exact - start) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("mapped", [False, True])
def test_the_fingerprint_that_checkpoints_store_is_that_of_pefts_own_merge(mapped, tiny_llama, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    adapted = add_lora(model, LoraConfig(rank=4), seed=0)
    with trial_adapter(model, SMALL):
        adapted.save_pretrained(tmp_path)
    in_bf16 = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.bfloat16)
    by_peft = peft.PeftModel.from_pretrained(in_bf16, tmp_path).merge_and_unload()
    ours = load_language_model(Source("model.name", str(tmp_path)), torch.bfloat16, mapped=mapped)
    assert weights_fingerprint(ours) == weights_fingerprint(by_peft)


def test_a_linear_layer_that_computes_something_else_keeps_doing_so():
    class Doubling(torch.nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    model = tiny_model()
    base_layer = model.model.layers[0].mlp.up_proj
    base_layer.__class__ = Doubling
    add_lora(model, LoraConfig(rank=4), seed=0)
    inputs = torch.randn(3, base_layer.in_features)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model.model.layers[0].mlp.up_proj(inputs), base_layer(inputs))


def test_no_dither_is_saved(tiny_llama, tmp_path):
    train(tiny_llama, tmp_path, train__lr=0, **BF16)
    in_checkpoint = load_file(tmp_path / "checkpoints/step-000002/model-weights-000.safetensors")
    assert torch.equal(matrices(in_checkpoint), stored(tiny_llama))
    assert torch.equal(stored(tmp_path / "model"), stored(tiny_llama))


def test_the_proof_at_the_start_sees_a_merge_that_rounds_to_the_nearest(base, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(modules, "rounded", torch.Tensor.to)
    train(base, tmp_path, model__lora__rank=4, **BF16)
    assert "Sampling without fused layers" in caplog.text and "of a small change in the trainer's" in caplog.text


@pytest.mark.parametrize("precision", [slow("fp32"), "bf16"])
def test_the_proof_at_the_start_sees_an_adapter_that_is_merged_wrongly(
    precision, tiny_llama, tmp_path, monkeypatch, caplog
):
    merged = modules.merged
    monkeypatch.setattr(modules, "merged", lambda matrix, layer: 4 * matrix - 3 * merged(matrix, layer))
    train(tiny_llama, tmp_path, model__lora__rank=4, train__precision=precision)
    assert "Sampling without fused layers" in caplog.text


def test_the_proof_after_the_first_update_sees_one_that_is_rounded_away(base, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "_add_noise", lambda *_, **__: None)
    with pytest.raises(TrainingError, match="The sampler does not follow the trainer"):
        train(base, tmp_path, train__lr=None, train__steps=4, **BF16)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", BF16),
        slow("llama", {"train__precision": "fp16", "algo": "ppo"}),
        slow("gemma3_text", BF16 | {"algo": "rloo"}),
        slow("gpt2", BF16 | {"algo": "reinforce_pp", "model__lora__rank": 2}),
        slow("mixtral", BF16 | {"algo": "rloo"}),
    ],
)
def test_rounding_neither_clips_a_token_nor_counts_as_kl(model_type, changes, tmp_path):
    narrow_bounds = {"algo__loss__clip_low": 1e-4, "algo__loss__clip_high": 1e-4}
    train(save_tiny(tmp_path / "model", model_type), tmp_path / "run", **changes, **narrow_bounds)
    first, second = untimed(tmp_path / "run")
    assert first["policy/logprob_gap"] > 1e-3
    assert first["policy/clip_fraction"] == second["policy/clip_fraction"] == 0
    assert abs(first["kl/mean"]) < 1e-3

    gaps = [
        abs(a - b)
        for one in dump(tmp_path / "run", 1)
        for a, b in zip(one["logprobs"], one["sampler_logprobs"], strict=True)
    ]
    assert first["policy/logprob_gap_mean"] == pytest.approx(sum(gaps) / len(gaps), rel=1e-3)
