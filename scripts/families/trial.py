"""Trains one family's tiny model in each way, and holds what the run logged to a plain forward pass."""

import json
import logging
import re
import traceback
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import rlhf
from rlhf.commands.export import export
from rlhf.errors import Interrupted, TrainingError, UserError
from rlhf.models.verify import first_line
from rlhf.tracking.console import stderr_console
from scripts.families.tiny import write_tiny_model

PROMPTS = ["a shared start of some length one", "a shared start of some length two", "b"]
TOLERANCE = 1e-3


@dataclass
class Result:
    family: str
    sampler: str = "-"
    """`engine`, `plain`, `refused` or `FAILED`."""
    critic: str = "-"
    """This and the next are `yes`, `refused` or `FAILED`. LoRA may also be `merged only`."""
    lora: str = "-"
    note: str = ""

    @property
    def trains(self) -> bool:
        return self.sampler in ("engine", "plain")

    @property
    def has_failed(self) -> bool:
        return "FAILED" in (self.sampler, self.critic, self.lora)


def try_family(family: str, folder: Path) -> Result:
    """PPO first, since it does all that the others do. If it cannot run, GRPO takes its place."""
    result, trial = Result(family), _Trial(folder)
    try:
        trial.model = write_tiny_model(family, folder / "model")
    except Exception as error:
        return Result(
            family, note=f"not tried, since no tiny one could be made: {first_line(error).partition('. ')[0]}"
        )
    result.critic = trial.verdict("ppo")
    algo = "ppo" if result.critic == "yes" else "grpo"
    verdict = "yes" if algo == "ppo" else trial.verdict(algo)
    result.sampler = trial.sampler if verdict == "yes" else verdict
    if result.trains:
        result.lora = trial.verdict(algo, lora_rank=2)
    if result.lora == "yes" and not trial.adapter_loads():
        result.lora = "merged only"
    result.note = "; ".join(dict.fromkeys(trial.notes)).replace(repr(str(folder / "model")), "it")
    return result


class _Trial:
    model: torch.nn.Module
    run_folder: Path
    """The latest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sampler = ""
        self.notes: list[str] = []

    def verdict(self, algo: str, lora_rank: int = 0) -> str:
        warnings = BufferingHandler(capacity=1000)
        logging.getLogger("rlhf").addHandler(warnings)
        try:
            with stderr_console().capture(), patch("rlhf.tracking.tracker.write_report"):
                self._train(algo, lora_rank)
        except UserError as refusal:
            self.notes.append(first_line(refusal).partition(". Give")[0].removeprefix("model.name: "))
            return "refused"
        except Interrupted:
            raise
        except Exception as error:
            traceback.print_exc()
            self.notes.append(f"{type(error).__name__}: {first_line(error)}")
            return "FAILED"
        finally:
            logging.getLogger("rlhf").removeHandler(warnings)
        for record in warnings.buffer:
            if slower := re.search(
                r"(plain path|without the engine|without a cache).* slower: (.*)\.", record.getMessage()
            ):
                reason = re.sub(
                    r" by [\d.e+-]+| \(it differs.*", "", slower[2]
                )  # The figure is only that of these weights.
                self.notes.append(reason if slower[1] == "plain path" else f"{slower[1]}: {reason}")
        return "yes"

    def adapter_loads(self) -> bool:
        try:
            export(self.run_folder, self.folder / "adapter", dtype=None, adapter=True)
        except TrainingError:
            self.notes.append("peft does not load its adapter whole, so `rlhf export --adapter` stops with a message")
            return False
        return True

    def _train(self, algo: str, lora_rank: int) -> None:
        """A run's model and an export each check themselves against the trainer's log-probabilities."""
        run_folder = self.run_folder = self.folder / f"{algo}-{lora_rank}"
        settings = {
            "algo": algo,
            "model": {"name": str(self.folder / "model"), "lora": {"rank": lora_rank}},
            "rollout": {"prompts_per_step": len(PROMPTS), "group_size": 2, "max_new_tokens": 4},
            "train": {"steps": 2, "lr": 1e-3, "precision": "fp32"},
            "log": {"tokens": True, "wandb": {"mode": "disabled"}},
            "reward.checksum.in_process": True,
            "run.dir": str(run_folder),
        }
        run = rlhf.train(settings, data=PROMPTS, rewards=checksum)
        if not lora_rank:
            self.sampler = json.loads((run_folder / "run.json").read_text())["sampler"]
        gaps = [step["policy/logprob_gap"] for step in run.metrics] + self._gaps_to_plain_pass(run_folder)
        if not max(gaps) < TOLERANCE:
            raise AssertionError(f"the sampler, the trainer and a plain pass differ by {max(gaps):.2g}")
        if not run.metrics[0]["policy/grad_norm"] > 0:
            raise AssertionError("there was no gradient")

    @torch.no_grad()
    def _gaps_to_plain_pass(self, run_folder: Path) -> list[float]:
        gaps = []
        for line in (run_folder / "rollouts" / "step-000001.jsonl").read_text().split("\n")[:-1]:
            record = json.loads(line)
            prompt, completion = record["prompt_ids"], record["completion_ids"]
            logits = self.model(input_ids=torch.tensor([prompt + completion]), use_cache=False).logits[
                0, len(prompt) - 1 :
            ]
            expected = logits.log_softmax(-1)[range(len(completion)), completion]
            gaps.append((expected - torch.tensor(record["logprobs"])).abs().max().item())
        return gaps


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 97 / 97 for ids in completion_ids]
