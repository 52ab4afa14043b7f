"""Tiny whole runs for the simulated GPU, and what holds them to float32 on a CPU."""

import json
from unittest.mock import patch

import torch
import yaml

from rlhf.cli.main import main
from rlhf.runs.checkpoint.store import read_tensors
from rlhf.types import Completion
from tests.support import supervised
from tests.support.launch import overrides
from tests.support.small_runs import STOP_IDS, dump, untimed
from tests.support.tiny import save_tiny

SLACK = 2.5
"""How many times the plain 16-bit path's error a run may have. On so few tokens, both vary that much by chance."""
TF32_ERROR = 1e-4
"""Allowed in float32. The simulated device has no TF32, so this is far below a real one's."""
PROMPTS = ["a start that fills more than a page: one", "a start that fills more than a page: two", "b"]
# Triton's interpreter takes each row's key heads one at a time.
SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def save_model(folder, model_type="llama", **settings):
    return save_tiny(folder, model_type, **({} if model_type == "gpt2" else SHAPE) | settings)


def command(kind, model, folder, settings=()):
    """Only the sizes, the rate and what is kept on disk differ from the defaults."""
    folder.parent.mkdir(exist_ok=True)
    kept = {"checkpoint.every": 1, "checkpoint.keep": 3}
    if kind != "train":
        return supervised.command(kind, model, folder, **kept | dict(settings))
    small = {
        "model.name": model,
        "run.dir": str(folder),
        "data.train": supervised.write_rows(folder.parent / "prompts.jsonl", [{"prompt": one} for one in PROMPTS]),
        "reward.mine.path": "tests.support.small_runs:checksum",
        "reward.mine.in_process": True,
        "rollout.prompts_per_step": 2,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 4,
        "rollout.stop_ids": STOP_IDS,
        "train.steps": 2,
        "train.lr": 1e-2,  # So that a sampler that has missed the update is far off.
        "train.max_grad_norm": None,
        "log.tokens": True,
        "log.wandb.mode": "disabled",
    }
    return [kind, *overrides(small | kept | dict(settings))]


def assert_took_the_fast_path(outcome, samples=True, compiles=True):
    assert (outcome.exit_code, outcome.warnings) == (0, []), outcome.messages
    assert any(message.startswith("Device: cuda") for message in outcome.messages)
    assert outcome.counts["launches"] > 0 or not samples
    assert outcome.counts["compiled_calls"] > 0 or not compiles
    if samples:
        assert outcome.counts["replays"] > outcome.counts["captures"] > 0


def assert_agrees_with_float32(kind, model, folder, settings=()):
    """The first step is taken again on the CPU's plain path, in float32 and in the run's own precision."""
    precision = json.loads((folder / "run.json").read_text())["precision"]
    exact, plain = (_first_step_on_cpu(kind, model, folder, dict(settings), one) for one in ("fp32", precision))
    found, expected, by_plain = (_figures(run, kind) for run in (folder, exact, plain))
    if kind == "train":  # The sampler has the same yardstick as the trainer.
        found["sampler_logprobs"] = _token_values(folder, "sampler_logprobs")
        expected["sampler_logprobs"], by_plain["sampler_logprobs"] = expected["logprobs"], by_plain["logprobs"]
    for name, values in found.items():
        error, plain_error = (float((one - expected[name]).norm()) for one in (values, by_plain[name]))
        assert error <= SLACK * plain_error + TF32_ERROR * float(expected[name].norm()), (name, error, plain_error)


def assert_sampler_follows(folder):
    first, *later = untimed(folder)
    for step in later:
        assert step["policy/logprob_gap_mean"] < 3 * first["policy/logprob_gap_mean"] + TF32_ERROR
        assert step["policy/skipped_updates"] == 0 and step.get("policy/clip_fraction", 0) == 0
    assert abs(first.get("kl/mean", 0)) < 0.01


def _figures(folder, kind):
    """After one step, Adam's first moment is a tenth of the gradient."""
    figures = {}
    for role in ("model", "critic"):
        state = dict(read_tensors(folder / "checkpoints/step-000001", f"{role}-optimizer"))
        if moments := [state[name].flatten() for name in sorted(state) if name.endswith(":exp_avg")]:
            figures[f"{role}'s gradient"] = torch.cat(moments)
    assert figures["model's gradient"].any()
    if kind == "train":
        figures["logprobs"] = _token_values(folder, "logprobs")
    return figures


def _first_records(folder):
    """With no correction, `logprobs` are the sampler's."""
    return [{"sampler_logprobs": record["logprobs"]} | record for record in dump(folder, 1)]


def _token_values(folder, name):
    records = sorted(_first_records(folder), key=lambda record: (record["prompt_ids"], record["completion_ids"]))
    return torch.tensor([value for record in records for value in record[name] if value is not None])


def _first_step_on_cpu(kind, model, original, settings, precision):
    folder = original.with_name(f"{original.name}-on-cpu-{precision}")
    alone = {key: value for key, value in settings.items() if key not in ("rollout.processes", "rollout.lag")}
    alone |= {"train.precision": precision, "model.fast_path": False, "train.steps": 1}
    stored = yaml.safe_load((original / "config.yaml").read_text())
    if kind == "train" and stored["algo"]["correction"]["kind"] == "auto":
        alone["algo.correction.kind"] = "truncate"  # What `auto` is on a GPU.
    replaying = patch("rlhf.rollout.worker.build_sampler", lambda *_: Replay(_first_records(original)))
    with replaying, patch("rlhf.tracking.tracker.write_report"):
        assert main(command(kind, model, folder, alone)) == 0
    return folder


class Replay:
    """A sampler that writes what another run's did. Rounding would otherwise change a token now and then."""

    name = "replay"
    written_tokens = 0

    def __init__(self, records):
        self._open, self._turns = [], []
        for record in records:
            ids, logprobs = record["completion_ids"], record["sampler_logprobs"]
            written = [place for place, logprob in enumerate(logprobs) if logprob is not None]
            for length in record.get("turn_lengths", [len(ids)]):
                turn, written = slice(written[0], written[0] + length), written[length:]
                self._turns.append((record["prompt_ids"] + ids[: turn.start], ids[turn], logprobs[turn]))

    def load_weights(self):
        pass

    def release(self):
        pass

    def submit(self, request):
        self._open.append(request)

    def step(self):
        request = self._open.pop(0)
        place = next(place for place, turn in enumerate(self._turns) if turn[0] == request.prompt.ids)
        _, ids, logprobs = self._turns.pop(place)
        return [(request, Completion(ids, logprobs, 0.0, request.sampling.stop.reason(ids) or "length"))]
