import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from rlhf.cli.main import main
from rlhf.config.schema.model import LoraConfig
from rlhf.errors import TrainingError, UserError
from rlhf.models.loading.source import Source
from rlhf.models.loading.weights import load_classifier, load_language_model
from rlhf.models.peft.lora import add_lora
from rlhf.models.peft.quantization import TRANSFORMERS_SETTINGS, QuantizedLinear, quantize, round_as_quantized
from rlhf.runs.checkpoint.rebuild import rebuild_model
from rlhf.runs.checkpoint.store import read_checkpoint
from rlhf.runs.export.model import write_model
from tests.support import oracle
from tests.support.exports import assert_sampled_by, export, load_as_the_card_says
from tests.support.small_runs import dump, train
from tests.support.supervised import command, run, save_encoder
from tests.support.tiny import save_tiny, tiny_model
from tests.support.tiny_multimodal import save_tiny_multimodal

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.usefixtures("no_report")
CPU = torch.device("cpu")
# bitsandbytes' own 4-bit layer, which a model card loads, needs whole blocks in each row on some CPUs.
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), initializer_range=0.05, **WIDE)


def dequantized(base, bits):
    """Plain linear layers that hold what transformers' own quantisation rounds the weights to."""
    settings = transformers.BitsAndBytesConfig(**TRANSFORMERS_SETTINGS[bits])
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=settings)
    return model.dequantize(torch.float32).eval()


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_outputs_and_gradients_are_those_of_the_weights_that_transformers_rounds_to(bits, base):
    ours, plain = load_language_model(Source("model.name", base), torch.float32), dequantized(base, bits)
    results = []
    for model in (ours, plain):
        add_lora(model, LoraConfig(rank=2), seed=0)
        if model is ours:
            quantize(model, bits, CPU)
        with torch.no_grad():  # After this, bitsandbytes' own layer would have no gradient on some CPUs.
            oracle.logprobs(model, [5, 6], [7])
        logprobs = oracle.logprobs(model, [5, 6, 7], [8, 9])
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        results.append([logprobs, *torch.autograd.grad(logprobs.sum(), trained)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert not any("base_layer.weight" in name for name, _ in ours.named_parameters())


def test_a_16_bit_run_s_adapter_names_its_base_s_type_and_is_checked_weight_by_weight(base, tmp_path, monkeypatch):
    train(base, tmp_path / "run", model__lora__rank=2, model__quantize="4bit", train__precision="bf16", train__steps=1)
    assert load_as_the_card_says(export(tmp_path / "run", tmp_path / "adapter", "--adapter")).dtype == torch.bfloat16

    monkeypatch.setattr(
        "peft.PeftModel.load_adapter", lambda *_, **__: SimpleNamespace(missing_keys=[], unexpected_keys=[])
    )
    with pytest.raises(TrainingError, match="does not load the adapter's weight"):
        write_model(tmp_path / "empty", *read_checkpoint(tmp_path / "run"), adapter=True)


def test_a_transposed_layer_with_a_bias_is_close_to_the_original_and_copies_share_its_weight():
    layer, inputs = tiny_model("gpt2").transformer.h[0].mlp.c_fc, torch.randn(2, 3, 32)
    layer.bias.data.normal_()
    quantized = QuantizedLinear(layer, "8bit", CPU)
    assert 0 < oracle.relative_error([quantized(inputs).detach()], [layer(inputs).detach()]) < 0.01
    assert copy.deepcopy(quantized).matrix is quantized.matrix


def test_a_run_samples_from_the_quantised_base_and_exports_what_it_trained(base, tmp_path, caplog):
    folder, settings = tmp_path / "run", {"model__lora__rank": 2, "model__quantize": "4bit", "train__lr": 1e-2}
    result = train(base, folder, algo="ppo", algo__kl__coef=0.1, **settings)
    assert "sampler: engine" in caplog.text
    assert max(row["policy/logprob_gap"] for row in result.metrics) < 1e-5
    assert_sampled_by(dequantized(base, "4bit"), folder, step=2, field="ref_logprobs")
    assert dump(folder, 2)[0]["logprobs"] != pytest.approx(dump(folder, 2)[0]["ref_logprobs"], abs=1e-3)

    adapter = export(folder, tmp_path / "adapter", "--adapter")
    assert load_as_the_card_says(adapter).is_loaded_in_4bit
    layer = "model.layers.0.mlp.up_proj"
    lora = load_file(adapter / "adapter_model.safetensors")
    up, down = (lora[f"base_model.model.{layer}.lora_{part}.weight"] for part in "BA")
    before = dequantized(base, "4bit").get_parameter(f"{layer}.weight")
    after = load_file(folder / "model/model.safetensors")[f"{layer}.weight"]
    torch.testing.assert_close(after, before + 2 * up @ down)


@torch.no_grad()
def gap_from_trainer(model, folder):
    probe = read_checkpoint(folder)[1]["probe"]
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # That kernel of bitsandbytes computes in 16 bits.
    if model.can_generate():
        values = [oracle.logprobs(model, row[:1], row[1:]) for row in probe["rows"]]
    else:
        values = [model(torch.tensor([row])).logits[0] for row in probe["rows"]]
    return (torch.cat(values) - torch.tensor(probe["values"])).abs().max()


@pytest.mark.parametrize(
    ("kind", "bits", "family"), [("sft", "8bit", "gpt2"), ("dpo", "4bit", "llama"), ("rm", "8bit", "bert")]
)
def test_every_form_of_the_result_is_the_model_that_was_trained(kind, bits, family, base, tmp_path):
    if family != "llama":
        base = save_encoder(tmp_path / "base") if family == "bert" else save_tiny(tmp_path / "base", family)
    folder = run(kind, base, tmp_path / "run", model__lora__rank=2, model__quantize=bits, data__eval=None)
    adapter = export(folder, tmp_path / "adapter", "--adapter")
    named = Source("model.name", str(adapter))
    forms = [
        load_as_the_card_says(folder / "model"),
        load_as_the_card_says(adapter),
        rebuild_model(*read_checkpoint(folder)),
        load_classifier(named, torch.float32, new_head_seed=0)
        if kind == "rm"
        else load_language_model(named, torch.float32),
    ]
    assert max(gap_from_trainer(model.eval(), folder) for model in forms) < 1e-4


def test_a_16_bit_run_s_model_has_the_values_of_its_16_bit_base_in_float32(tmp_path):
    base = save_tiny_multimodal(tmp_path / "base", "gemma3")
    keys = {"model__lora": {"rank": 2, "targets": ["q_proj"]}, "model__quantize": "4bit", "train__precision": "bf16"}
    folder = run("sft", base, tmp_path / "run", data__eval=None, train__steps=1, **keys)
    held = load_language_model(Source("model.name", base, dithers_weights=False), torch.bfloat16).requires_grad_(False)
    quantize(held, "4bit", CPU)
    layer, written = "model.language_model.layers.0.mlp.up_proj", load_as_the_card_says(folder / "model")
    assert torch.equal(written.get_submodule(layer).weight, held.get_submodule(layer).weight.float())
    assert {weight.dtype for weight in written.parameters()} == {torch.float32}


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_a_second_stage_keeps_on_average_what_the_first_one_learned(bits):
    """Its change is far smaller than the gap between two levels, so the nearest level is the one it started at."""
    model = tiny_model(hidden_size=256, intermediate_size=512, num_hidden_layers=1).requires_grad_(False)
    round_as_quantized(model, bits, torch.float32)
    mlp = model.model.layers[0].mlp
    before = mlp.up_proj.weight.clone()
    change = torch.randn_like(before) * {"4bit": 0.005, "8bit": 0.0003}[bits]
    mlp.up_proj.weight += change
    quantize(model, bits, CPU)
    assert ((mlp.up_proj.weight - before) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.1)


def test_a_second_stage_exports_what_it_trained_too(base, tmp_path, caplog):
    keys = {"model__lora__rank": 2, "model__quantize": "4bit", "data__eval": None, "train__steps": 1}
    first = run("sft", base, tmp_path / "first", **keys)
    second = run("sft", first / "model", tmp_path / "second", **keys)
    assert gap_from_trainer(load_as_the_card_says(second / "model"), second) < 1e-4
    assert main(["export", str(second), str(tmp_path / "adapter"), "--adapter"]) == 2
    assert "started from a QLoRA run's model" in caplog.text


def test_what_cannot_be_quantised_is_refused_with_the_way_out(base, tmp_path, caplog):
    assert main(command("sft", base, tmp_path / "run", model__quantize="4bit")) == 2
    assert "model.lora.rank=16" in caplog.text
    config = transformers.AutoConfig.from_pretrained(base)
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained(tmp_path / "fp8")
    with pytest.raises(UserError, match=r"already quantised.*original model.*model\.quantize=4bit"):
        load_language_model(Source("model.name", str(tmp_path / "fp8")), torch.float32)
