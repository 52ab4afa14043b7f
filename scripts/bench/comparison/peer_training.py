"""One workload on TRL's GRPOTrainer."""

import tempfile
import time
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from scripts.bench.comparison import tools
from scripts.bench.comparison.workloads import LEARNING_RATE, Workload, checksum
from scripts.bench.measure import seconds_since_launch


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.startup = 0.0
        self.began = 0.0
        self.seconds: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.startup = seconds_since_launch()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.began)


def run(workload: Workload, rows: list[dict[str, Any]], steps: int) -> dict[str, Any]:
    lengths: list[list[int]] = []

    def reward(completion_ids: list[list[int]], informative: list[bool], **_: Any) -> list[float]:
        lengths.append([len(ids) for ids in completion_ids])
        return checksum(completion_ids, informative)

    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
    model.generation_config.eos_token_id = [model.generation_config.eos_token_id, *workload.extra_stop_ids]
    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    clock = StepClock()
    has_tools = workload.turns > 1
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        lengths_of_turns = _with_tools(workload, tokenizer, patches) if has_tools else {}
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            max_steps=steps,
            num_generations=workload.group_size,
            max_completion_length=tools.MAX_TOKENS if has_tools else workload.new_tokens,
            generation_kwargs=lengths_of_turns or None,
            per_device_train_batch_size=workload.peer_micro_batch,
            gradient_accumulation_steps=workload.prompts * workload.group_size // workload.peer_micro_batch,
            beta=workload.kl_coef,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            disable_dropout=True,
            gradient_checkpointing=False,
            shuffle_dataset=False,
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            model,
            reward,
            config,
            Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[clock],
            tools=[tools.look_up] if has_tools else None,
        ).train()
    return {"startup": clock.startup, "step_seconds": clock.seconds, "lengths": lengths}


def _with_tools(workload: Workload, tokenizer: Any, patches: ExitStack) -> dict[str, int]:
    """Scripts the calls, and returns the settings that give every turn its length."""
    script = tools.Script(workload.turns)

    def parse(_: Any, ids: list[int], *, prefix: list[int], **__: Any) -> dict[str, Any]:
        return script.reply(tokenizer.decode(prefix), tokenizer.decode(ids))

    tokenizer.chat_template = tools.chat_template()
    patches.enter_context(patch("trl.trainer.grpo_trainer.parse_response", parse))
    return {"min_new_tokens": workload.new_tokens, "max_new_tokens": workload.new_tokens}
