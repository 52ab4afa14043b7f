"""Both backends, against the small stand-ins."""

import gc
import random
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rlhf.config.schema.model import LoraConfig
from rlhf.errors import TrainingError, UserError
from rlhf.models.loading.source import Source
from rlhf.models.loading.weights import load_language_model
from rlhf.models.peft.lora import add_lora
from rlhf.models.peft.quantization import quantize
from rlhf.models.policy import Policy
from rlhf.sampling.base import SamplingParams, SamplingRequest
from rlhf.sampling.stopping import StopRule
from rlhf.sampling.vllm.weights import gather_weights
from rlhf.types import ModelInput
from tests.sampling.vllm import checks
from tests.sampling.vllm.checks import Trainer
from tests.support.tiny import END, save_tiny, tiny_model

PROCESSED = {"logprobs_mode": "processed_logprobs"}


@pytest.fixture(params=["server", "colocated"])
def where(request, serve, llms):
    """The keys of `rollout.vllm`."""
    return {"url": serve(**PROCESSED).url} if request.param == "server" else {}


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_it_follows_updates(where, lora_rank):
    checks.check_updates(Trainer(tiny_model(seed=1), SamplingParams(checks.STOP, 0.5), lora_rank, **where))


def test_stop_strings_and_seeds(where):
    trainer = Trainer(tiny_model(), **where)
    checks.check_stop_strings(trainer)
    checks.check_seeds(trainer)


def test_greedy(where):
    Trainer(tiny_model(), SamplingParams(checks.STOP, 0.0), **where).check_samples()


@pytest.mark.parametrize(
    ("sampling", "mode", "advice"),
    [
        (SamplingParams(checks.STOP, 1.0, top_k=3), "raw_logprobs", None),
        (SamplingParams(checks.STOP, 1.0, top_k=3), "processed_logprobs", "--logprobs-mode raw_logprobs"),
        (SamplingParams(checks.STOP, 0.5), "raw_logprobs", "--logprobs-mode processed_logprobs"),
        (SamplingParams(checks.STOP, 0.5, top_k=3, top_p=0.9), "processed_logprobs", "sample at temperature 1"),
    ],
)
def test_logprobs_are_at_the_temperature_and_over_the_whole_vocabulary(serve, caplog, sampling, mode, advice):
    Trainer(tiny_model(), sampling, url=serve(logprobs_mode=mode).url).check_samples()
    assert advice in caplog.text if advice else "the trainer computes them" not in caplog.text


def test_only_our_rule_ends_a_completion(serve):
    server = serve(token_cap=2)
    completions = Trainer(tiny_model(), url=server.url).check_samples(StopRule(5))
    assert {len(one.ids) for one in completions} == {5}
    continuations = [request for request in server.engine.requests if request["prompt"][0] == 7]
    assert len({request["seed"] for request in continuations}) == len(continuations) == 6
    assert all(request["ignore_eos"] and END not in request["stop_token_ids"] for request in continuations)


def test_only_the_adapter_travels_after_its_base(serve):
    server = serve(max_lora_rank=8)  # It starts with other weights than the trainer's.
    checks.check_updates(Trainer(tiny_model(seed=1), lora_rank=2, url=server.url))
    assert (server.engine.reloads, len(server.engine.adapters), len(server.loaded_adapters)) == (1, 3, 1)


def test_in_16_bits_the_adapter_is_merged_since_vllms_own_would_lose_a_small_one(serve):
    server = serve(max_lora_rank=8, dtype="bfloat16")
    trainer = Trainer(tiny_model(), lora_rank=2, url=server.url)
    trainer.sample(), trainer.update(), trainer.sample()
    assert (server.engine.reloads, server.engine.adapters) == (2, {})


def test_unchanged_weights_are_not_sent_again_and_no_file_stays(serve, tmp_path):
    server = serve()
    trainer = Trainer(tiny_model(), url=server.url, weights_dir=str(tmp_path / "shared"))
    trainer.sample(), trainer.sample()
    assert server.engine.reloads == 1 and not list(tmp_path.rglob("*.safetensors"))
    del trainer
    assert not list((tmp_path / "shared").iterdir())


@pytest.mark.parametrize("enable_lora", [False, True])
def test_it_sleeps_between_rollouts(llms, enable_lora):
    trainer = Trainer(tiny_model(), lora_rank=2, kwargs={"enable_sleep_mode": True, "enable_lora": enable_lora})
    assert llms[0].asleep
    for size in (0, 0.01, 0):  # An evaluation and the step after it have the same weights.
        trainer.check_samples()
        assert llms[0].asleep
        trainer.update(size)
    assert llms[0].engine.reloads == (1 if enable_lora else 3)
    del trainer.sampler
    gc.collect()
    assert llms[0].was_shut_down_awake


def test_release_drops_open_requests(where):
    trainer = Trainer(tiny_model(), **where)
    trainer.sampler.load_weights()
    trainer.sampler.submit(SamplingRequest(ModelInput([9]), 0, SamplingParams(StopRule(3))))
    trainer.sampler.release()
    assert trainer.sampler.step() == []
    trainer.check_samples()


def test_a_vllm_that_cannot_start_does_not_wait_for_the_other_processes(llms, monkeypatch):
    """They are in vLLM's own collectives, so its error must leave at once for the watch on failures to see it."""

    def no_room(**_):
        monkeypatch.setattr(
            "rlhf.runtime.distributed.processes.Processes.gather", lambda *_: pytest.fail("It would wait here.")
        )
        raise ValueError("too little free memory")

    monkeypatch.setattr(sys.modules["vllm"], "LLM", no_room)
    with pytest.raises(UserError, match="could not start: too little free memory"):
        Trainer(tiny_model())


def test_the_global_generators_are_left_alone(llms):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    model = tiny_model(seed=5)
    before = states()
    Trainer(model).sample()
    assert states() == before


@pytest.mark.parametrize(("precision", "dtype", "size"), [("fp32", "float32", 1e-6), ("bf16", "bfloat16", 1e-5)])
@pytest.mark.parametrize("is_stale", [False, True])
def test_one_small_update_shows_a_server_that_ignores_it(serve, precision, dtype, size, is_stale):
    """Such a server still agrees with the trainer within the tolerance."""
    server = serve(dtype=dtype)
    trainer = Trainer(tiny_model(), precision=precision, url=server.url)
    trainer.sample()
    if is_stale:
        server.engine.accepted_reloads = 1
    trainer.update(size)
    if is_stale:
        with pytest.raises(TrainingError, match="did not take the trainer's new weights"):
            trainer.sample()
    else:
        trainer.sample()
        assert trainer.sampler._proof.is_complete


def test_the_proof_waits_for_an_update_that_it_can_see(serve):
    server = serve()
    server.engine.accepted_reloads = 1
    trainer = Trainer(tiny_model(), url=server.url)
    for size in (1e-10, 1e-5):
        trainer.sample()
        trainer.update(size)
    with pytest.raises(TrainingError, match="did not take"):
        trainer.sample()


def test_a_server_that_computes_another_model_is_refused(serve, tmp_path):
    server = serve(save_tiny(tmp_path, hidden_act="relu"))
    with pytest.raises(UserError, match="another model or config"):
        Trainer(tiny_model(), url=server.url).sample()


@pytest.mark.parametrize(
    ("options", "way_out"),
    [
        ({"dev_mode": False}, "not in dev mode.*VLLM_SERVER_DEV_MODE=1"),
        ({"sees_files": False}, "set rollout.vllm.weights_dir"),
        ({"max_lora_rank": 1}, "--max-lora-rank"),
        ({"logprobs_mode": "raw_logits"}, "--logprobs-mode"),
        ({"key": "secret"}, "VLLM_API_KEY"),
    ],
)
def test_a_server_that_cannot_be_used_says_why(serve, options, way_out):
    with pytest.raises(UserError, match=way_out):
        Trainer(tiny_model(), lora_rank=2, url=serve(**options).url).sample()


def test_a_server_of_another_shape_is_sent_nothing(serve):
    server = serve()
    with pytest.raises(UserError, match=r"hidden_size is 32 where model.name's is 64"):
        Trainer(tiny_model(hidden_size=64), url=server.url)
    assert server.engine.reloads == 0


def test_the_key_and_the_length_limit(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    trainer = Trainer(tiny_model(), url=serve(key="secret").url + "/v1/")
    with pytest.raises(UserError, match=r"maximum context length.*--max-model-len"):
        trainer.sample(StopRule(300))


def test_a_prefix_cache_that_stays_full_is_an_error(serve, monkeypatch):
    monkeypatch.setattr("rlhf.sampling.vllm.server.RESET_PAUSE", 0)
    server = serve()
    server.engine.is_busy = True
    with pytest.raises(TrainingError, match="cannot empty its prefix cache"):
        Trainer(tiny_model(), url=server.url).sample()


def test_a_second_run_on_the_server_is_noticed(serve):
    url = serve().url
    first = Trainer(tiny_model(), url=url)
    first.sample()
    Trainer(tiny_model(seed=1), url=url).sample()
    with pytest.raises(TrainingError, match="another command uses it"):
        first.sample()


def test_a_server_that_hangs_is_given_up_on(serve):
    server = serve()
    trainer = Trainer(tiny_model(), url=server.url)
    trainer.sampler._backend._client._http.timeout = 0.05
    with server.lock, pytest.raises(TrainingError, match=r"rollout.vllm.timeout"):
        trainer.sample()


def test_without_vllm_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(UserError, match=r"\[vllm\]"):
        Trainer(tiny_model())


@pytest.mark.parametrize(("family", "settings"), [("gpt2", {}), ("mixtral", {"num_local_experts": 2})])
def test_weights_go_out_as_a_checkpoint_has_them(tmp_path, family, settings):
    """With LoRA merged in. GPT-2's are tied and transposed, and transformers joins Mixtral's experts."""
    model = load_language_model(Source("model.name", save_tiny(tmp_path / "start", family, **settings)), torch.float32)
    wrapper = add_lora(model, LoraConfig(rank=2), seed=0)
    for weight in model.parameters():
        weight.data += 0.1 * weight.requires_grad
    pieces = gather_weights(Policy(model), torch.float32, merge_lora=True)
    found = {name: weight.clone() for piece in pieces for name, weight in piece.items()}
    wrapper.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(found, load_file(tmp_path / "merged/model.safetensors"))


def test_a_quantised_base_goes_out_as_the_trainer_computes_with_it():
    pytest.importorskip("bitsandbytes")
    model, plain = tiny_model(), tiny_model()
    add_lora(model, LoraConfig(rank=2, targets=["q_proj"]), seed=0)
    quantize(model, "8bit", torch.device("cpu"))
    pieces = gather_weights(Policy(model), torch.float32, merge_lora=True)
    plain.load_state_dict({name: weight for piece in pieces for name, weight in piece.items()})
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(plain(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
