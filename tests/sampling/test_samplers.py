import copy

import pytest
import torch

from rlhf.config.schema.rollout import SamplingConfig
from rlhf.sampling.base import SamplingParams
from rlhf.sampling.engine.engine import Engine
from rlhf.sampling.engine.fused.modules import Projection
from rlhf.sampling.plain import PlainSampler
from rlhf.sampling.selection import build_sampler
from rlhf.sampling.stopping import PartialCompletion, StopRule, model_stop_ids
from rlhf.sampling.weights import SamplerWeights
from rlhf.types import Prompt
from tests.kernels.test_drawing import assert_follows
from tests.models.packed.test_fast_path import FAST, PLAIN, build
from tests.sampling.helpers import RELATED, SAMPLING, UNRELATED, assert_as_if_alone, generate, sampler_for, slow
from tests.support import oracle
from tests.support.tiny import END, tiny_model, tiny_tokenizer

QUICK = ("llama", "gemma2", "gpt2", "qwen3_5_text", "bloom")


@pytest.mark.parametrize("model_type", [name if name in QUICK else slow(name) for name in FAST | PLAIN])
def test_each_completion_is_what_the_model_gives_for_it_alone(model_type, caplog):
    sampler = sampler_for(build(model_type))
    assert isinstance(sampler, PlainSampler if model_type in PLAIN else Engine)
    assert "Sampling without" not in caplog.text
    for prompts in (UNRELATED, RELATED[:3]):
        assert_as_if_alone(generate(sampler, prompts, samples=2), build(model_type))


def test_a_sampler_that_disagrees_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(Projection, "forward", lambda self, x: x.new_ones(*x.shape[:-1], len(self.weight)))
    sampler = sampler_for(build("llama"))
    assert isinstance(sampler, Engine) and "without fused layers" in caplog.text
    assert_as_if_alone(generate(sampler, RELATED), build("llama"))

    monkeypatch.setattr("rlhf.kernels.paged_attention.KVCache.copy_blocks", lambda *_: None)
    assert isinstance(sampler_for(build("llama")), PlainSampler) and "without the engine" in caplog.text


def test_a_cache_that_gives_other_numbers_than_a_whole_pass_is_left_out(caplog):
    def roberta():  # `generate` counts its positions from 0, and a whole pass from after the pad token's id.
        return tiny_model("roberta", is_decoder=True, pad_token_id=1)

    sampler = sampler_for(roberta())
    assert "without a cache" in caplog.text
    assert_as_if_alone(generate(sampler, UNRELATED, samples=2), roberta())


@pytest.mark.parametrize("model_type", PLAIN)
def test_rounding_does_not_cost_the_plain_sampler_its_cache(model_type):
    policy, runtime = oracle.prepared_policy(build(model_type, initializer_range=0.5), precision="bf16")
    sampler = build_sampler(policy, runtime, SamplingConfig())
    assert sampler.use_cache and sampler.weights.policy.compute_dtype == torch.bfloat16
    assert {weight.dtype for weight in sampler.weights.policy.parameters()} == {torch.bfloat16}


def test_sampled_frequencies_follow_the_model():
    sampling = SamplingParams(StopRule(2), 0.7)
    group = [one for _, one in generate(sampler_for(build("llama"), 0.7), [[5, 6]], sampling, samples=6000)]
    with torch.no_grad():
        first = oracle.distributions(build("llama"), [5, 6], [0], 0.7)[0].exp()
        second = (build("llama")(torch.tensor([[5, 6, token] for token in range(261)])).logits[:, -1] / 0.7).softmax(-1)
    assert_follows(torch.tensor([one.ids[0] for one in group]), first)
    assert_follows(torch.tensor([one.ids[1] for one in group]), first @ second)


@pytest.mark.parametrize("plain", [False, True])
def test_only_the_stop_ids_of_a_generation_config_count(plain):
    model = build("llama")
    settings = {"do_sample": True, "top_k": 1, "top_p": 0.1, "repetition_penalty": 5.0, "min_new_tokens": 12}
    model.generation_config.update(eos_token_id=list(range(8, 261, 8)), **settings)
    before = copy.deepcopy(model.generation_config)
    assert model_stop_ids(model, tiny_tokenizer()) == SAMPLING.stop.ids
    sampler = PlainSampler(SamplerWeights(*oracle.prepared_policy(model))) if plain else sampler_for(model)
    assert_as_if_alone(generate(sampler, UNRELATED), build("llama"))
    assert model.generation_config == before


@pytest.mark.parametrize("stop", ["</a>", "é!", " ", "\n\n"])
def test_a_stop_string_ends_a_completion_and_stays_in_its_text(stop):
    tokenizer = tiny_tokenizer()
    draft = PartialCompletion(StopRule(50, strings=["never", stop], tokenizer=tokenizer))
    for token in tokenizer.encode(f"<a>é\n/{stop}more"):
        draft.add(token, 0.0, 0.0)
    assert draft.completion.finish_reason == "stop"
    assert draft.rule.text(Prompt("", "", "", [9]), draft.completion.ids) == f"<a>é\n/{stop}"


def test_the_text_has_the_template_s_opening_and_special_tokens_but_no_stop_token():
    tokenizer = tiny_tokenizer()
    prompt = Prompt([], [], "", [9], opening="<think>")
    assert (
        StopRule(50, [END], tokenizer=tokenizer).text(prompt, tokenizer.encode("a<|user|> .<|end|>"))
        == "<think>a<|user|> ."
    )
