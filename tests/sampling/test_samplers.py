import copy
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from rlhf.config.schema import SamplingConfig
from rlhf.experience.rollouts import Prompt
from rlhf.sampling import fast, scheduler
from rlhf.sampling.drawing import draw
from rlhf.sampling.fast import FastSampler
from rlhf.sampling.plain import PlainSampler
from rlhf.sampling.sampler import Request, Sampling
from rlhf.sampling.selection import build_sampler
from rlhf.sampling.stopping import Draft, StopRule, model_stop_ids
from rlhf.sampling.weights import SamplerWeights
from tests import oracle
from tests.models.test_fast_path import FAST, PLAIN, build
from tests.sampling.test_drawing import KEYS, assert_follows
from tests.tiny import END, tiny_tokenizer

START = list(range(30, 54))
UNRELATED = [[7], [*START, 1, 2, 3], [5, 6, 7, 8], [*START, 9]]
RELATED = [[*START, 1, 2, 3], START, [*START, 9], [*START, 4, 5, 6, 7, 8], [*START, 9]]
SAMPLING = Sampling(StopRule(12, range(0, 261, 8)), temperature=0.5)


def generate(sampler, prompts, sampling=SAMPLING, samples=3):
    requests = [Request(prompt, KEYS[index * samples :][:samples].tolist()) for index, prompt in enumerate(prompts)]
    groups = {}
    sampler.generate(requests, sampling, groups.__setitem__)
    return [(request, groups[index]) for index, request in enumerate(requests)]


@torch.no_grad()
def assert_as_if_alone(results, model, sampling=SAMPLING):
    """Every token is what one unpadded pass and that token's own random numbers give."""
    for request, completions in results:
        for key, one in zip(request.keys, completions, strict=True):
            distribution = oracle.distributions(model, request.prompt, one.ids, sampling.temperature)
            positions = torch.arange(len(one.ids))
            tokens, logprobs, entropy = draw(distribution, torch.full_like(positions, key), positions, sampling)
            assert one.ids == tokens.tolist()
            assert one.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
            assert one.entropy == pytest.approx(entropy.sum().item(), abs=1e-3)
            assert not sampling.stop.ids & set(one.ids[:-1])
            assert one.finish_reason == ("stop" if one.ids[-1] in sampling.stop.ids else "length")
            assert one.finish_reason == "stop" or len(one.ids) == sampling.stop.max_new_tokens


def sampler_for(model, temperature=SAMPLING.temperature, **settings):
    return build_sampler(*oracle.settled_policy(model, temperature), SamplingConfig(**settings))


@pytest.mark.parametrize("model_type", FAST | PLAIN)
def test_each_completion_is_what_the_model_gives_for_it_alone(model_type):
    sampler = sampler_for(build(model_type))
    assert isinstance(sampler, PlainSampler) if model_type in PLAIN else sampler.pack_weights
    for prompts in (UNRELATED, RELATED[:3]):
        assert_as_if_alone(generate(sampler, prompts, samples=2), build(model_type))


@pytest.mark.parametrize("prompts", [UNRELATED, RELATED, [[3]], [START]])
@pytest.mark.parametrize("cache_tokens", [1, 100, 170])
def test_a_small_cache_is_refilled_and_changes_nothing(prompts, cache_tokens):
    sampler = replace(sampler_for(build("qwen2"), cache_tokens=cache_tokens), prefill_tokens=2)
    assert_as_if_alone(generate(sampler, prompts), build("qwen2"))


def test_finished_rows_leave_and_waiting_ones_take_their_place(monkeypatch):
    monkeypatch.setattr(fast, "CPU_MAX_ROWS", 4)
    sampler, fed = sampler_for(build("llama")), []
    sampler.weights.policy.model.lm_head.register_forward_hook(lambda _, inputs, __: fed.append(len(inputs[0])))
    lengths = [len(one.ids) for _, group in generate(sampler, RELATED) for one in group]
    assert len(set(lengths)) > 3 and sum(fed) == sum(lengths)
    assert fed[0] == 4 and fed == sorted(fed, reverse=True)


class Traced:
    """Stands in for CUDA graphs: it replays recorded tensor operations, and cannot record one that reads a value."""

    def __init__(self):
        self.graphs = {}

    def __call__(self, shapes, step):
        if shapes not in self.graphs:
            self.graphs[shapes] = None
            step()
        elif self.graphs[shapes] is None:
            self.graphs[shapes] = make_fx(lambda: step())()  # Unlike a capture, tracing takes the step.
        else:
            self.graphs[shapes]()


@pytest.mark.parametrize(("prompts", "top_p"), [(UNRELATED, 1.0), (RELATED, 0.9)])
def test_the_static_decoder_can_be_recorded_and_replayed(prompts, top_p, monkeypatch):
    monkeypatch.setattr(fast, "CPU_MAX_ROWS", 10)
    monkeypatch.setattr(scheduler, "STATIC_STEPS_PER_LOOK", 5)
    monkeypatch.setattr(scheduler, "STATIC_WIDTH_STEP", 8)
    recorder, sampling = Traced(), replace(SAMPLING, top_p=top_p)
    sampler = replace(sampler_for(build("qwen2")), pack_weights=False, recorder=lambda: recorder)
    assert_as_if_alone(generate(sampler, prompts, sampling), build("qwen2"), sampling)
    assert 1 < len(recorder.graphs) <= 4 and any(recorder.graphs.values())


def test_a_sampler_that_disagrees_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(
        "rlhf.sampling.packed._packed_linear", lambda weight, bias, x: x.new_ones(*x.shape[:-1], len(weight))
    )
    sampler = sampler_for(build("llama"))
    assert isinstance(sampler, FastSampler) and not sampler.pack_weights
    assert "without packed weights" in caplog.text


def test_sampled_frequencies_follow_the_model():
    sampling = Sampling(StopRule(2), temperature=0.7)
    ((_, group),) = generate(sampler_for(build("llama"), 0.7), [[5, 6]], sampling, samples=6000)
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
    sampler = PlainSampler(SamplerWeights(*oracle.settled_policy(model))) if plain else sampler_for(model)
    assert_as_if_alone(generate(sampler, UNRELATED), build("llama"))
    assert model.generation_config == before


def test_a_bf16_copy_follows_the_trained_weights():
    policy, runtime = oracle.settled_policy(build("llama"), precision="bf16")
    weights = SamplerWeights(policy, runtime)
    with torch.no_grad():
        policy.model.lm_head.weight += 1
    weights.refresh()
    assert torch.equal(weights.policy.model.lm_head.weight, policy.model.lm_head.weight.bfloat16())
    assert weights.policy.model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize("stop", ["</a>", "é!", " ", "\n\n"])
def test_a_stop_string_ends_a_completion_and_stays_in_its_text(stop):
    tokenizer = tiny_tokenizer()
    draft = Draft(StopRule(50, strings=["never", stop], tokenizer=tokenizer))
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
