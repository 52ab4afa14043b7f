"""The engine as a GPU runs it, with Triton's interpreter and a stand-in for CUDA graphs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from rlhf.kernels.types import Drawing
from rlhf.sampling.sampler import Sampling
from rlhf.sampling.stopping import StopRule
from scripts.shapes import shape
from tests.models.test_fast_path import build
from tests.sampling.helpers import RELATED, START, assert_as_if_alone, engine_for, generate

interpreter = pytest.importorskip("triton.runtime.interpreter")
from rlhf.kernels.decoding import triton_kernels  # noqa: E402
from scripts.bench import counts  # noqa: E402


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operations on the same tensors, and runs none of the Python between."""

    def __init__(self, step):
        super().__init__()
        self.operations, run = [], interpreter.InterpretedFunction.run

        def launch(kernel, *args, **kwargs):
            self.operations.append((run, (kernel, *args), kwargs, None))
            with _disable_current_modes():
                run(kernel, *args, **kwargs)

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(interpreter.InterpretedFunction, "run", launch)
            step()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            raise RuntimeError("called a synchronizing operation")
        self.operations.append((operator, args, kwargs or {}, result))
        return result

    def __call__(self):
        for operator, args, kwargs, recorded in self.operations:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture(autouse=True)
def weights_at_fixed_addresses(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # A CPU packs them anew each time.


def one_layer(model_type):
    """Of attention. A hybrid has a recurrent one too."""
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1}
    if model_type == "qwen3_5_text":
        return build(model_type, linear_num_key_heads=1, linear_num_value_heads=1, **shape)
    return build(model_type, num_hidden_layers=1, **shape)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_text"])
def test_one_graph_serves_new_weights_another_cache_and_other_settings(model_type):
    model, graphs = one_layer(model_type), []
    engine = engine_for(model, triton_kernels(), burst=2, capture=lambda step: graphs.append(Graph(step)) or graphs[-1])
    assert_as_if_alone(generate(engine, RELATED[:2], Sampling(StopRule(3)), samples=2), one_layer(model_type))

    other = one_layer(model_type)
    for trained, weight in zip(model.parameters(), other.parameters(), strict=True):
        trained.data.copy_(weight.data.mul_(1.1))
    sampling = Sampling(StopRule(3, range(0, 261, 3)), Drawing(0.5, top_p=0.75))
    assert_as_if_alone(generate(engine, [START + START, [4]], sampling, samples=2), other)
    assert len(graphs) == 1


def test_a_batch_size_at_which_the_model_waits_for_the_device_runs_without_a_graph(caplog):
    model = one_layer("llama")

    def waits_at_many_rows(_module, _ids, hidden):
        if hidden.shape[1] > 8:
            hidden.max().item()

    model.model.embed_tokens.register_forward_hook(waits_at_many_rows)
    engine = engine_for(model, triton_kernels(), burst=2, capture=Graph)
    assert_as_if_alone(generate(engine, [[1, 2]], Sampling(StopRule(1)), samples=9), one_layer("llama"))
    assert engine.runner.uncaptured == [16] and isinstance(engine.runner.graphs[8], Graph)
    assert "without CUDA graphs" in caplog.text


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_decoding_step_launches_little_waits_seldom_and_reads_what_it_must(lora_rank):
    qwen = shape("qwen3", 256, 1024, 16, 4, 2, vocab_size=1024, head_dim=64)
    found = counts.count(qwen, lora_rank, prompts=2, prompt_tokens=128, new_tokens=256)
    assert 10 <= found.launches_per_layer <= 12
    assert found.captures[0] > 0 and found.captures[1:] == [0, 0]
    assert 0 < found.waits_per_step <= 1
    assert 1 <= found.bytes_over_floor <= 1.3
