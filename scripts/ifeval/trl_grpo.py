"""TRL's GRPO on the prompts, rewards and batch of one of our configs, for a given time of training."""

import time
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from rlhf.config.schema.stages import TrainConfig
from rlhf.rewards.manager import RewardManager
from rlhf.rollout.prompts import read_prompts
from rlhf.runs.records import read_object, write_record
from rlhf.training.rates import default_rate
from rlhf.types import Completion, Episode, Group, Record

MICRO_BATCH = 8
MOST_STEPS = 100_000
TIME_FILE = "time.json"


def saved_points(folder: Path) -> list[tuple[Path, Record]]:
    """The whole checkpoints, in order, each with its step and its seconds of training."""
    points = [(file.parent, read_object(file)) for file in folder.glob(f"checkpoint-*/{TIME_FILE}")]
    return sorted(points, key=lambda point: point[1]["step"])


class Clock(TrainerCallback):
    """Counts the steps' time alone. It saves at even shares of `limit` seconds, and stops there."""

    def __init__(self, folder: Path, spent: float, limit: float, points: int) -> None:
        self.folder, self.spent, self.limit, self.interval = folder, spent, limit, limit / points

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        before = self.spent
        self.spent += time.monotonic() - self.began
        control.should_training_stop = self.spent >= self.limit
        control.should_save = control.should_training_stop or self.spent // self.interval > before // self.interval

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        step = state.global_step
        write_record(self.folder / f"checkpoint-{step}" / TIME_FILE, {"step": step, "seconds": self.spent})
        for checkpoint, _time in saved_points(self.folder)[:-1]:
            (checkpoint / "optimizer.pt").unlink(missing_ok=True)


def train(config: TrainConfig, folder: Path, seconds: float, points: int, settings: Record) -> None:
    """Goes on from the last checkpoint. `settings` are further ones of `GRPOConfig`."""
    checkpoint, spent = None, 0.0
    if saved := saved_points(folder):
        checkpoint, spent = str(saved[-1][0]), saved[-1][1]["seconds"]
    if spent >= seconds:
        return
    prompts = read_prompts(config)
    training, tokenizer = prompts.training, prompts.tokenizer
    manager = RewardManager(
        config.reward,
        config.score,
        max_new_tokens=config.rollout.max_new_tokens,
        total_steps=MOST_STEPS,
        columns=training.columns,
        tokenizer=tokenizer,
        runtime=None,
    )

    def episode(draw: int, ids: list[int]) -> Episode:
        text = tokenizer.decode(ids, skip_special_tokens=True)
        has_stopped = ids[-1] == tokenizer.eos_token_id
        completion = Completion(ids, [0.0] * len(ids), 0.0, "stop" if has_stopped else "length", text)
        return Episode.of(training[draw], completion)

    def reward(completion_ids: list[list[int]], draw: list[int], trainer_state: Any, **_: Any) -> list[float | None]:
        scoring = manager.begin(trainer_state.global_step + 1)
        groups = groupby(zip(draw, completion_ids, strict=True), key=lambda pair: pair[0])
        for place, (one, pairs) in enumerate(groups):
            scoring.add(Group(place, training[one], [episode(one, ids) for _, ids in pairs]))
        return [score.total for scores in scoring.result().values() for score in scores]

    rows = Dataset.from_list([{"prompt": training[draw].content, "draw": draw} for draw in range(len(training))])
    arguments = trl.GRPOConfig(**_settings(config, folder) | settings)
    clock = Clock(folder, spent, seconds, points)
    with manager:
        trainer = trl.GRPOTrainer(config.model.name, reward, arguments, rows, callbacks=[clock])
        trainer.train(resume_from_checkpoint=checkpoint)


def micro_batches(config: TrainConfig, most: int) -> Record:
    """The settings that split a step's completions evenly, into passes of at most `most`."""
    completions = config.rollout.prompts_per_step * config.rollout.group_size
    size = max(size for size in range(1, most + 1) if completions % size == 0)
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": completions // size}


def _settings(config: TrainConfig, folder: Path) -> Record:
    """The loss and the advantages stay TRL's own."""
    rollout, update = config.rollout, config.train
    return {
        "output_dir": str(folder),
        "seed": config.seed,
        "shuffle_dataset": False,  # The rows are in the order of our draws.
        "num_generations": rollout.group_size,
        "max_completion_length": rollout.max_new_tokens,
        "temperature": rollout.temperature,
        "top_p": rollout.top_p,
        "beta": config.algo.kl.coef,
        **micro_batches(config, MICRO_BATCH),
        "max_steps": MOST_STEPS,
        "learning_rate": default_rate(config) if update.lr is None else update.lr,
        "lr_scheduler_type": "constant_with_warmup",
        "warmup_steps": update.warmup_steps,
        "adam_beta1": update.betas[0],
        "adam_beta2": update.betas[1],
        "adam_epsilon": update.eps,
        "weight_decay": update.weight_decay,
        "max_grad_norm": update.max_grad_norm or 0.0,
        "model_init_kwargs": {"dtype": "float32"},  # Weights in bf16 would round small updates away.
        "bf16": update.precision == "bf16",
        "activation_checkpointing": False,
        "disable_dropout": True,
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
