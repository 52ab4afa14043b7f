"""The engine in CUDA graphs, on the simulated GPU and in float32, where every token can be held to a plain pass."""

import pytest
import torch

from rlhf.kernels.decoding import triton_kernels
from rlhf.sampling.base import SamplingParams
from rlhf.sampling.engine.cuda_graphs import CudaGraphs
from rlhf.sampling.stopping import StopRule
from tests.gpu.simulating import on_gpu
from tests.models.packed.test_fast_path import build
from tests.sampling.helpers import RELATED, START, assert_as_if_alone, engine_for, generate
from tests.support.simulated_gpu.counts import counts


def one_layer(model_type):
    """Of attention. A hybrid has a recurrent one too."""
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1}
    if model_type == "qwen3_5_text":
        return build(model_type, linear_num_key_heads=1, linear_num_value_heads=1, **shape)
    return build(model_type, num_hidden_layers=1, **shape)


def engine_in_graphs(model):
    return engine_for(model, triton_kernels(), burst=2, capture=CudaGraphs(), precision="fp32")


def sample_before_and_after_an_update(model_type):
    model = one_layer(model_type)
    engine = engine_in_graphs(model)
    assert_as_if_alone(generate(engine, RELATED[:2], SamplingParams(StopRule(3)), samples=2), one_layer(model_type))

    other = one_layer(model_type)
    for trained, weight in zip(model.parameters(), other.parameters(), strict=True):
        trained.data.copy_(weight.data.mul_(1.1))
    sampling = SamplingParams(StopRule(3, range(0, 261, 3)), 0.5, top_p=0.75)
    assert_as_if_alone(generate(engine, [START + START, [4]], sampling, samples=2), other)
    return counts["captures"], counts["replays"]


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_text"])
def test_one_graph_serves_new_weights_another_cache_and_other_settings(model_type):
    assert on_gpu(sample_before_and_after_an_update, model_type) == (1, 6)


def sample_with_a_model_that_waits_at_many_rows():
    def wait(_module, _ids, hidden):
        if hidden.shape[1] > 8:
            hidden.max().item()

    model = one_layer("llama")
    model.model.embed_tokens.register_forward_hook(wait)
    engine = engine_in_graphs(model)
    assert_as_if_alone(generate(engine, [[1, 2]], SamplingParams(StopRule(1)), samples=9), one_layer("llama"))
    return engine.runner.uncaptured, counts["captures"]


def test_a_batch_size_at_which_the_model_waits_for_the_device_runs_without_a_graph():
    assert on_gpu(sample_with_a_model_that_waits_at_many_rows) == ([16], 1)


def test_a_capture_that_ran_out_of_memory_is_tried_again():
    def capture(step):
        if not attempts:
            attempts.append("failed")
            raise torch.OutOfMemoryError
        attempts.append("captured")
        return step

    attempts = []
    runner = engine_for(one_layer("llama"), triton_kernels(), capture=capture, precision="fp32").runner
    with pytest.raises(torch.OutOfMemoryError):
        runner.capture_up_to(1)
    runner.capture_up_to(1)
    assert attempts == ["failed", "captured"]
