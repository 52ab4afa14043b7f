"""Finds the run's loss, and says what is wrong with a user's own."""

import traceback
from collections.abc import Mapping
from dataclasses import fields, replace

import torch
from torch import Tensor

from rlhf.algo.loss_checks import BadLoss, run_loss
from rlhf.algo.loss_types import Loss, LossInput, LossOutput
from rlhf.config.loss import LossConfig
from rlhf.errors import UserError
from rlhf.plugins import load_object
from rlhf.training.batch import Experience

KEYS_OF_FIELDS = {
    "entropy": "algo.loss.needs_entropy=true",
    "ref_logprobs": "algo.kl.coef above 0 (with algo.kl.placement=none it charges nothing)",
}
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


def try_own_loss(loss: Loss, experience: Experience, config: LossConfig) -> str | None:
    """For `rlhf check`: runs it on made-up log-probabilities near the old ones. Returns a trouble, or raises."""
    batch, rows = experience.batch, experience.scored.nonzero().squeeze(1)
    if not len(rows):
        return None
    noise = torch.rand((2, *batch.mask.shape), generator=torch.Generator().manual_seed(0)) * batch.mask
    every_row = LossInput(
        logprobs=batch.old - noise[0] / 4,
        old_logprobs=batch.old,
        ref_logprobs=batch.ref,
        advantages=experience.advantages,
        mask=batch.mask,
        sampler_logprobs=batch.sampled,
        entropy=noise[1] if config.needs_entropy else None,
    )

    def losses_of(chosen: Tensor) -> Tensor:
        part = _rows_of(every_row, chosen, batch.columns(chosen.tolist()))
        return run_own_loss(loss, part, config)[0].detach().float().where(part.mask, 0)

    together = losses_of(rows)
    for index, row in enumerate(rows):
        alone = losses_of(row[None])[0]
        if not torch.allclose(alone, together[index, : len(alone)], rtol=1e-3, atol=1e-5):
            return (
                f"algo.loss ({config.path}) gives a completion another loss alone than among others, so the gradient "
                "would depend on train.micro_batch_tokens and on the number of processes. Compute each row from that "
                "row's masked tokens only. A statistic over completions belongs in an estimator."
            )
    return None


def _rows_of(batch: LossInput, rows: Tensor, columns: Mapping[str, list[object]]) -> LossInput:
    """As a micro-batch would hold them: no wider than the longest."""
    width = int(batch.mask[rows].sum(1).max())
    given = {field.name: getattr(batch, field.name) for field in fields(batch)}
    tensors = {name: values[rows, :width] for name, values in given.items() if isinstance(values, Tensor)}
    for name in tensors.keys() & {"logprobs", "entropy"}:
        tensors[name].requires_grad_()
    return replace(batch, columns=columns, **tensors)
