"""Finds the run's loss, and says what is wrong with a user's own."""

import traceback
from collections.abc import Mapping
from dataclasses import fields, replace

import torch
from torch import Tensor

from rlhf.algo.loss_checks import BadLoss, run_loss
from rlhf.algo.losses import Loss, LossInput, LossOutput
from rlhf.config.schema.algo import LossConfig
from rlhf.errors import UserError
from rlhf.plugins import load_object
from rlhf.training.batch import Experience

KEYS_OF_FIELDS = {
    "entropy": "algo.loss.needs_entropy=true",
    "ref_logprobs": "algo.kl.coef above 0 (with algo.kl.placement=none it charges nothing)",
}
TRIED_ROWS = 32
TRAINERS_GROUPS = ("batch", "completion", "critic", "episode", "eval", "kl", "policy", "reward", "teacher", "tools")


def load_loss(config: LossConfig) -> Loss:
    if not config.path:
        return load_object(f"rlhf.algo.policy_losses.{config.name}:loss", "algo.loss.name")
    loss = load_object(config.path, "algo.loss.path")
    if not callable(loss):
        raise UserError(f"algo.loss.path={config.path} is not a function. Write it as `def loss(batch, settings)`.")
    return loss


def run_own_loss(loss: Loss, batch: LossInput, config: LossConfig) -> LossOutput:
    try:
        losses, metrics = run_loss(loss, batch, config)
    except BadLoss as error:
        raise UserError(f"algo.loss ({config.path}): {error}.") from None
    except Exception as error:
        raise UserError(f"algo.loss ({config.path}): {_explain(error, batch, config)}") from error
    return losses, {_logged_name(name): values for name, values in metrics.items()}


def _logged_name(name: str) -> str:
    """It must not replace a figure of the trainer's, some of which steer the run or rank a study."""
    group, slash, _ = name.partition("/")
    is_free = name == "policy/clip_fraction" or (slash and group not in TRAINERS_GROUPS)
    return name if is_free else f"loss/{name}"


def _explain(error: Exception, batch: LossInput, config: LossConfig) -> str:
    frames = traceback.extract_tb(error.__traceback__)[2:]  # After this file's and `run_loss`'s.
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    message = f"it raised {type(error).__name__}: {error}{place}."
    if isinstance(error, KeyError):
        message += f" batch.columns has {list(batch.columns)}, and settings.kwargs has {list(config.kwargs)}."
    elif "None" in str(error):
        absent = [name for name in KEYS_OF_FIELDS if getattr(batch, name) is None]
        message += "".join(f" batch.{name} is None without {KEYS_OF_FIELDS[name]}." for name in absent)
    elif not frames:
        message += " It is called as loss(batch, settings)."
    return message


def require_separate_rows(loss: Loss, experience: Experience, config: LossConfig, device: torch.device) -> bool:
    """Refuses a user's loss that mixes completions. False if this batch is too small to tell."""
    if not config.path or config.mixes_rows:
        return True
    scored = experience.scored.nonzero().squeeze(1)
    if len(scored) < 2:
        return False
    rows = scored[experience.advantages[scored].abs().amax(1).argsort(descending=True, stable=True)[:TRIED_ROWS]]
    every_row = _made_up_input(experience, config)

    def losses_and_slopes(chosen: Tensor) -> Tensor:
        part = _rows_of(every_row, chosen, experience.batch.columns(chosen.tolist()), device)
        losses = run_own_loss(loss, part, config)[0][part.mask]
        (slopes,) = torch.autograd.grad(losses.sum(), part.logprobs, materialize_grads=True)
        return torch.stack([losses.detach().float(), slopes[part.mask]])

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        together, again = losses_and_slopes(rows), losses_and_slopes(rows)
        if not _agree(together, again):  # It draws random numbers or keeps a count, so a difference says nothing.
            return True
        alone = torch.cat([losses_and_slopes(row[None]) for row in rows], dim=1)
    if not _agree(together, alone):
        raise UserError(
            f"algo.loss ({config.path}) gives a completion another loss alone than among others, so the gradient "
            "would depend on train.micro_batch_tokens and on the number of processes. Compute each row from that "
            "row's masked tokens only. A statistic over completions belongs in an estimator. If you do mean one over "
            "each micro-batch, set algo.loss.mixes_rows=true."
        )
    return True


def _agree(first: Tensor, second: Tensor) -> bool:
    scale = first.nan_to_num().abs().amax(1, keepdim=True).clamp(min=1e-30)
    return torch.allclose(first / scale, second / scale, rtol=1e-3, atol=1e-5, equal_nan=True)


def _made_up_input(experience: Experience, config: LossConfig) -> LossInput:
    """Near the old log-probabilities. Equal scores give no advantage, which would hide what the loss does with one."""
    batch = experience.batch
    noise = torch.rand((3, *batch.mask.shape), generator=torch.Generator().manual_seed(0))
    advantages = experience.advantages if experience.advantages.any() else (noise[2, :, :1] - 0.5) * batch.mask
    return LossInput(
        logprobs=batch.old - noise[0] * batch.mask / 4,
        old_logprobs=batch.old,
        ref_logprobs=batch.ref,
        advantages=advantages,
        mask=batch.mask,
        sampler_logprobs=batch.sampled,
        entropy=noise[1] * batch.mask if config.needs_entropy else None,
    )


def _rows_of(batch: LossInput, rows: Tensor, columns: Mapping[str, list[object]], device: torch.device) -> LossInput:
    """As a micro-batch would hold them: no wider than the longest."""
    width = int(batch.mask[rows].sum(1).max())
    given = {field.name: getattr(batch, field.name) for field in fields(batch)}
    tensors = {name: values[rows, :width].to(device) for name, values in given.items() if isinstance(values, Tensor)}
    for name in tensors.keys() & {"logprobs", "entropy"}:
        tensors[name].requires_grad_()
    return replace(batch, columns=columns, **tensors)
