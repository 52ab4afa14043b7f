"""A mixture of experts on the simulated GPU, which refuses any wait for the device inside a CUDA graph."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlhf.types import ModelInput
from tests.gpu.simulating import commands_on_gpus, on_gpu, run_command

every_card = pytest.mark.slow


def command(folder, **changes):
    from tests.gpu import whole_runs
    from tests.models.test_experts import FAMILIES

    model = whole_runs.save_model(folder / "model", "qwen3_moe", **FAMILIES["qwen3_moe"])
    settings = {key.replace("__", "."): value for key, value in changes.items()}
    return whole_runs.command("train", model, folder / "run", settings | {"rollout.group_size": 2})


def assert_learns_and_samples_alike(folder):
    """A mean, since rounding sends a token to another expert now and then."""
    rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    assert len(rows) == 2
    assert all(row["policy/grad_norm"] > 0 and row["policy/logprob_gap_mean"] < 0.15 for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "changes"),
    [
        ("a100", {"model__compile": False}),
        ("a100", {"model__lora__rank": 4}),
        ("a100", {"train__precision": "fp32"}),
        ("l4", {}),
        ("t4", {}),
        ("h100", {}),
        ("h100", {"train__precision": "fp16"}),
    ],
    ids=str,
)
def test_a_run_decodes_in_cuda_graphs_and_nothing_falls_back(card, changes, tmp_path):
    outcome = on_gpu(run_command, command(tmp_path, **changes), card=card)
    assert (outcome.exit_code, outcome.warnings) == (0, [])
    assert outcome.counts["captures"] and outcome.counts["replays"]
    assert_learns_and_samples_alike(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("sharding", "rank"), [("fsdp2", 0), ("fsdp2", 4), ("ddp", 0)])
def test_so_do_several_gpus(sharding, rank, tmp_path):
    run = command(tmp_path, train__sharding=sharding, model__lora__rank=rank)
    printed = commands_on_gpus([run], card="a100")
    assert "slower" not in "".join(printed)
    assert_learns_and_samples_alike(tmp_path)


class ExpertDtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "rlhf":
            self.seen.setdefault(operator.name(), set()).update(str(tensor.dtype) for tensor in args[:2])
        return operator(*args, **(kwargs or {}))


def dtypes_in_training():
    from rlhf.models.packed.batching import Example
    from tests.models.test_experts import mixture
    from tests.support import oracle

    policy, _ = oracle.prepared_policy(mixture(), device="cuda")
    with ExpertDtypes() as dtypes:
        policy.hidden_states([Example.predicting(ModelInput([1, 2, 3]), [4, 5])]).sum().backward()
    return dtypes.seen


@pytest.mark.parametrize(
    ("card", "dtype"), [("a100", "torch.bfloat16"), pytest.param("t4", "torch.float16", marks=every_card)]
)
def test_float32_experts_are_multiplied_in_16_bits_in_both_passes(card, dtype):
    assert on_gpu(dtypes_in_training, card=card) == {
        "rlhf::expert_product": {dtype},
        "rlhf::expert_weight_gradient": {dtype},
    }


def choice_for(family, has_fault):
    from unittest.mock import patch

    from rlhf.kernels.triton import experts as kernels
    from rlhf.models.experts import choose_experts
    from tests.models.test_experts import mixture

    model, product = mixture(family), kernels.product

    def wrong_on_many_rows(inputs, *others):
        return product(inputs, *others) * (1.1 if len(inputs) > 100 else 1)

    with patch.object(kernels, "product", wrong_on_many_rows if has_fault else product):
        choose_experts(model, torch.device("cuda", 0), torch.bfloat16)
    return model.config._experts_implementation


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h"])
@pytest.mark.parametrize("card", ["a100", "h100"])
@pytest.mark.slow
def test_other_kinds_of_experts_pass_the_proof(family, card):
    assert on_gpu(choice_for, family, False, card=card) == "rlhf_fast"


def test_a_faulty_kernel_gives_way_to_the_loop():
    assert on_gpu(choice_for, "qwen3_moe", True, card="a100") == "rlhf_looped"
