"""Counts a run's peak memory on the simulated GPU, beside the estimate.

python -m tests.gpu.peaks [CASE ...]    # prints both, phase by phase
"""

import itertools
import random
import string
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

from tests.gpu.simulating import on_gpu

SMALL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8, "head_dim": 32}
WIDE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 8, "head_dim": 64}
LARGE_VOCABULARY = SMALL | {"num_hidden_layers": 2, "vocab_size": 32000}
MANY_KEYS = SMALL | {"intermediate_size": 128, "num_key_value_heads": 4, "head_dim": 64}
LORA = {"model.lora.rank": 8}
EAGER = {"model.compile": False}
CHECKPOINTING = {"train.activation_checkpointing": True}


@dataclass(frozen=True)
class Case:
    shape: dict
    settings: dict = field(default_factory=dict)
    prompts: int = 2
    group_size: int = 2
    prompt_tokens: int = 16
    new_tokens: int = 8
    family: str = "llama"
    card: str = "h100"
    command: str = "train"
    offload_optimizer: bool = False

    def with_(self, settings=(), **changes):
        return replace(self, settings=self.settings | dict(settings), **changes)


WEIGHTS = Case(WIDE)
ACTIVATIONS = Case(SMALL, prompts=4, group_size=8, prompt_tokens=64, new_tokens=64)
LOGITS = Case(LARGE_VOCABULARY, prompts=4, group_size=8, new_tokens=32)
CACHE = Case(MANY_KEYS, LORA | {"train.micro_batch_tokens": 256}, prompts=48, prompt_tokens=160, new_tokens=16)
CASES = {
    "weights": WEIGHTS,
    "weights-lora": WEIGHTS.with_(LORA),
    "weights-ppo": WEIGHTS.with_({"algo": "ppo"}),
    "weights-offloaded": WEIGHTS.with_(CHECKPOINTING | {"train.offload_frozen": True}, offload_optimizer=True),
    "activations": ACTIVATIONS,
    "activations-eager": ACTIVATIONS.with_(EAGER),
    "activations-lora": ACTIVATIONS.with_(LORA),
    "activations-lora-eager": ACTIVATIONS.with_(LORA | EAGER),
    "activations-checkpointing": ACTIVATIONS.with_(LORA | CHECKPOINTING),
    "activations-checkpointing-eager": ACTIVATIONS.with_(CHECKPOINTING | EAGER),
    "activations-t4": ACTIVATIONS.with_(card="t4"),
    "logits": LOGITS,
    "logits-lora-t4": LOGITS.with_(LORA, card="t4"),
    "cache": CACHE,
    "ppo-several-passes": WEIGHTS.with_(
        EAGER | {"algo": "ppo", "train.micro_batch_tokens": 256}, group_size=8, new_tokens=32
    ),
    "fp32": ACTIVATIONS.with_(EAGER | {"train.precision": "fp32"}),
    "t4-eager": ACTIVATIONS.with_(LORA | EAGER, card="t4", prompts=2, group_size=2, prompt_tokens=512),
    "qwen3": Case(
        {"hidden_size": 192, "intermediate_size": 730, "num_hidden_layers": 12, "head_dim": 96, "vocab_size": 9000},
        LORA,
        family="qwen3",
        prompts=2,
        group_size=4,
        prompt_tokens=200,
        new_tokens=100,
    ),
    "qwen2-tied": Case(
        SMALL | {"vocab_size": 50000, "tie_word_embeddings": True},
        EAGER | {"train.micro_batch_tokens": 128},
        family="qwen2",
        group_size=4,
        new_tokens=32,
    ),
    "gpt2": Case({"n_embd": 192, "n_layer": 6}, EAGER, family="gpt2", prompts=4, group_size=4, new_tokens=64),
    "sft": Case(SMALL, EAGER, command="sft", prompts=8, prompt_tokens=100, new_tokens=200),
    "dpo": Case(SMALL, LORA | EAGER, command="dpo", prompts=8, prompt_tokens=100, new_tokens=100),
    "rm": Case(SMALL, EAGER, command="rm", prompts=8, prompt_tokens=20, new_tokens=200),
}


def measure(case):
    """(counted, estimated), each in bytes by phase, with the largest as `peak`."""
    counted, shape = on_gpu(_count, case, card=case.card)
    return counted, _estimated(shape)


def _estimated(shape):
    estimate = shape.estimate()
    always = sum(estimate.always.values()) - estimate.always["torch itself"]  # The simulator has no CUDA context.
    phases = {name: always + sum(parts.values()) for name, parts in estimate.phases.items()}
    return phases | {"peak": max(phases.values())}


def _count(case):
    import torch

    import rlhf
    from rlhf.memory import plan
    from tests.support.tiny import save_tiny

    torch.compiler.reset()
    shapes, fit, held_before = [], plan.fitted, torch.cuda.memory_allocated()

    def noting_fit(run):
        shapes.append(replace(fit(run), offload_optimizer=case.offload_optimizer))
        return shapes[-1]

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        counted = stack.enter_context(_counting_phases())
        for target, stand_in in (_shortcuts() | {"rlhf.memory.plan.fitted": noting_fit}).items():
            stack.enter_context(patch(target, stand_in))
        shape = case.shape | {"max_position_embeddings": 4096, "initializer_range": 0.02}
        model = save_tiny(Path(folder, "model"), case.family, **shape)
        settings = {"model.name": model, "run.dir": f"{folder}/run", "checkpoint.every": 0, "train.steps": 2}
        getattr(rlhf, case.command)(settings | _settings(case) | case.settings, **_inputs(case))

    counted = {name: size - held_before for name, size in counted.items()}
    return counted | {"peak": max(counted.values())}, shapes[0]


def _settings(case):
    common = {"log.wandb.mode": "disabled", "data.holdout": None}
    if case.command != "train":
        return common | {"train.batch_size": case.prompts}
    return common | {
        "rollout.prompts_per_step": case.prompts,
        "rollout.group_size": case.group_size,
        "rollout.max_new_tokens": case.new_tokens,
        "reward.mine.in_process": True,
    }


def _inputs(case):
    generator, scores = random.Random(0), itertools.count()

    def text(tokens):
        return "".join(generator.choices(string.ascii_letters, k=tokens))

    prompts = [text(case.prompt_tokens) for _ in range(case.prompts)]
    if case.command == "train":
        return {"data": prompts, "rewards": {"mine": lambda completions, **_: [next(scores) for _ in completions]}}
    answers = ["completion"] if case.command == "sft" else ["chosen", "rejected"]
    return {"data": [{"prompt": prompt} | {name: text(case.new_tokens) for name in answers} for prompt in prompts]}


def _shortcuts():
    """Triton's kernels allocate nothing and are slow here, so they are skipped, with the proofs that would notice."""
    import torch

    from tests.support.simulated_gpu.views import on_host

    def skip_launch(_kernel, *arguments, **_):
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and argument.is_floating_point():
                on_host(argument.detach()).nan_to_num_(0.0)  # New memory is filled with NaN.

    def nothing(*_, **__):
        return None

    return {
        "tests.support.simulated_gpu.interpreter._interpret": skip_launch,
        "rlhf.sampling.selection.kernel_problem": nothing,
        "rlhf.sampling.base.output_disagreement": nothing,
        "rlhf.models.lm_head.kernel_disagreement": nothing,
        "rlhf.tracking.tracker.write_report": nothing,
        "rlhf.sampling.base.model_stop_ids": lambda *_: set(),  # As the estimate assumes, no completion stops.
    }


@contextmanager
def _counting_phases():
    import torch

    from rlhf.runtime.out_of_memory import Phases

    peaks, timed = {}, Phases.__call__

    @contextmanager
    def counted(phases, name):
        torch.cuda.reset_peak_memory_stats()
        with timed(phases, name):
            yield
        peaks[name] = max(peaks.get(name, 0), torch.cuda.max_memory_allocated())

    with patch.object(Phases, "__call__", counted):
        yield peaks


if __name__ == "__main__":
    from tests.gpu import peaks  # The GPU's process has to be able to import a case's class.

    for name in sys.argv[1:] or CASES:
        counted, estimated = peaks.measure(peaks.CASES[name])
        print(f"{name}: the estimate is {estimated['peak'] / counted['peak'] - 1:+.0%} off. In MB:")
        for title, sizes in (("counted", counted), ("estimated", estimated)):
            print(f"  {title}:", ", ".join(f"{phase} {size / 1e6:.1f}" for phase, size in sizes.items()), flush=True)
