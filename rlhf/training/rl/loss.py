"""All that the policy minimises in a minibatch: its loss, the KL term, the entropy bonus and the teacher's term."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import cast

import torch
from torch import Tensor

from rlhf.algo.correction import bounded_ratio
from rlhf.algo.distillation import generalized_jsd, kl_divergence
from rlhf.algo.loss_checks import BadLoss, run_loss
from rlhf.algo.losses import Loss, LossInput, LossOutput, kl_loss
from rlhf.config.schema.algo import AlgoConfig, LossConfig
from rlhf.errors import UserError
from rlhf.models.lm_head import TokenLoss
from rlhf.models.policy import Teacher
from rlhf.training.rl.batch import Experience
from rlhf.training.rl.models import Models
from rlhf.training.rl.replay_buffer import MicroBatchTokens
from rlhf.workers.user_code import load_object

KEYS_OF_FIELDS = {
    "entropy": "algo.loss.needs_entropy=true",
    "ref_logprobs": "algo.kl.coef above 0 (with algo.kl.placement=none it charges nothing)",
}
TRIED_ROWS = 32
TRAINERS_GROUPS = ("batch", "completion", "critic", "episode", "eval", "kl", "policy", "reward", "teacher", "tools")


class PolicyLoss:
    def __init__(self, loss: Loss, experience: Experience, algo: AlgoConfig, kl_coef: float, models: Models) -> None:
        self._loss, self._experience, self._algo = loss, experience, algo
        self._kl_coef = kl_coef if algo.kl.placement == "loss" else 0.0
        self._is_alone = models.runtime.processes.count == 1
        batch, is_only_update = experience.batch, models.old_logprobs.has_one_update
        # Then `old` is what this very pass gives. Another pass would round otherwise, and get tokens clipped for that.
        self._is_old_itself = bool(batch.pending_correction) or (is_only_update and batch.old is not batch.sampled)
        self._is_own = algo.loss.path is not None
        self.teacher = models.teacher if algo.distill.form == "vocabulary" else None
        """None if its word is in the advantages already."""
        self.needs_whole_completions = self._is_own or algo.loss.ratio != "token"
        self.acts_without_advantage = bool(self._is_own or self._kl_coef or algo.loss.entropy_coef or self.teacher)
        self.sums: dict[str, Tensor] = {}
        """Each metric's sum over the tokens that this process has passed."""
        self.failure: UserError | None = None
        """A user's loss has failed here. The other processes are waiting for this one's gradient, so it goes on."""

    def of(self, tokens: MicroBatchTokens, weights: Tensor) -> TokenLoss:
        """`weights` [N, T] sum the minibatch's tokens."""
        settings, batch = self._algo.loss, self._experience.batch
        weights, every_old = tokens.of(weights), tokens.of(batch.old)
        sampled, advantages = tokens.of(batch.sampled), tokens.of(self._experience.advantages)
        ref = None if batch.ref is None else tokens.of(batch.ref)
        correction = tokens.of(batch.correction.weights) if batch.correction else None
        columns = batch.columns(tokens.rows) if self._is_own else {}
        # A loss that treats each token by itself can take any chunk of them as one row.
        to_rows = tokens.pad if self.needs_whole_completions else torch.atleast_2d
        to_flat = tokens.unpad if self.needs_whole_completions else torch.flatten

        def loss(logprobs: Tensor, entropy: Tensor | None, span: slice) -> Tensor:
            old = logprobs.detach() if self._is_old_itself else every_old[span]
            given = LossInput(
                logprobs=to_rows(logprobs),
                old_logprobs=to_rows(old),
                ref_logprobs=None if ref is None else to_rows(ref[span]),
                advantages=to_rows(advantages[span]),
                mask=to_rows(torch.ones_like(logprobs, dtype=torch.bool)),
                sampler_logprobs=to_rows(sampled[span]),
                entropy=to_rows(entropy) if entropy is not None and settings.needs_entropy else None,
                columns=columns,
            )
            losses, metrics = self._run(given)
            self._add(tokens, {name: to_flat(values) for name, values in metrics.items()})

            terms = to_flat(losses)
            if correction is not None:
                terms = terms * correction[span]
            elif batch.pending_correction:
                terms = terms * bounded_ratio(old - sampled[span], batch.pending_correction).weights
            if self._kl_coef and ref is not None:
                terms = terms + self._kl_coef * kl_loss(logprobs, ref[span], old, self._algo.kl.estimator)
            if entropy is not None:
                terms = terms - settings.entropy_coef * entropy
            return (terms * weights[span]).sum()

        return TokenLoss(
            loss,
            needs_entropy=settings.needs_entropy or settings.entropy_coef > 0,
            per_token=not self.needs_whole_completions,
            vocabulary_loss=self._teachers_term(self.teacher, tokens, weights) if self.teacher else None,
        )

    def _run(self, batch: LossInput) -> LossOutput:
        if not self._is_own:
            return cast(LossOutput, self._loss(batch, self._algo.loss))
        try:
            return run_own_loss(self._loss, batch, self._algo.loss)
        except UserError as error:
            if self._is_alone:
                raise
            self.failure = self.failure or error
            return batch.logprobs * torch.nan, {}  # Every process then skips the optimiser's step.

    def _teachers_term(
        self, teacher: Teacher, tokens: MicroBatchTokens, weights: Tensor
    ) -> Callable[[slice, Tensor], Tensor]:
        settings = self._algo.distill
        with torch.no_grad():
            logits = teacher(tokens.examples, all_logits=True)

        def loss(span: slice, student: Tensor) -> Tensor:
            with torch.no_grad():  # Any further columns of the teacher's only pad its vocabulary.
                target = logits(span)[:, : student.shape[1]].log_softmax(-1)
            divergence = generalized_jsd(student, target, settings.beta)
            kl = divergence if settings.beta == 1 else kl_divergence(student.detach(), target)
            self._add(tokens, {"teacher/kl": kl})
            return settings.coef * (divergence * weights[span]).sum()

        return loss

    def _add(self, tokens: MicroBatchTokens, metrics: Mapping[str, Tensor]) -> None:
        if not tokens.filler:
            for name, values in metrics.items():
                self.sums[name] = values.detach().sum(dtype=torch.float32) + self.sums.get(name, 0)


def load_loss(config: LossConfig) -> Loss:
    if not config.path:
        return load_object(f"rlhf.algo.policy_losses.{config.name}:loss", "algo.loss.name")
    loss = load_object(config.path, "algo.loss.path")
    if not callable(loss):
        raise UserError(f"algo.loss.path={config.path} is not a function. Write it as `def loss(batch, settings)`.")
    return loss


def run_own_loss(loss: Loss, batch: LossInput, config: LossConfig) -> LossOutput:
    """Says what is wrong with a user's loss, if it fails."""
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
