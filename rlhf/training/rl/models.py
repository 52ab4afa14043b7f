"""The models of a reinforcement-learning run: policy, sampler, reference, critic and teacher."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from rlhf.config.schema.model import ModelConfig
from rlhf.config.schema.stages import TrainConfig
from rlhf.errors import UserError
from rlhf.models.backbone import infer
from rlhf.models.compiling import compile_layers
from rlhf.models.loading.source import Source, context_length
from rlhf.models.loading.tokenizer import load_tokenizer, require_embeddings
from rlhf.models.loading.weights import load_language_model, load_value_model, weights_fingerprint
from rlhf.models.packed.batching import Example
from rlhf.models.peft.lora import without_lora
from rlhf.models.placement import freeze, reference_copy
from rlhf.models.policy import Policy, Teacher
from rlhf.models.value_model import ValueModel
from rlhf.rollout.prompts import Prompts
from rlhf.runtime.runtime import Runtime
from rlhf.sampling.selection import build_sampler
from rlhf.training.rl.batch import Batch
from rlhf.training.rl.old_logprobs import OldLogprobs
from rlhf.training.rl.teacher import load_teacher
from rlhf.training.setup import make_learner, make_trainable, weight_dtype


class Models:
    def __init__(
        self, config: TrainConfig, runtime: Runtime, prompts: Prompts, total_steps: int, samples: bool = True
    ) -> None:
        """`samples` is False where other processes do that."""
        self.runtime, self.algo = runtime, config.algo
        self.correction = config.correction(runtime.is_exact)
        self.old_logprobs = OldLogprobs.of(config)
        dtype = weight_dtype(config.model, runtime)
        has_critic = config.algo.estimator.needs_critic
        critic_source = _critic_source(config.critic.name, config.model, prompts) if has_critic else None
        self.critic_warmup_steps = config.critic.warmup_steps if has_critic else 0

        self.policy, fingerprint = load_policy(config, dtype, prompts, mapped=runtime.sharded)
        self.fingerprints = {"model.name": fingerprint}
        make_trainable(self.policy, config.model, config.seed, runtime, prompts.max_length(self.policy.model.config))
        self.sampler = build_sampler(self.policy, runtime, config.rollout) if samples else None

        self.reference: Policy | None = None
        if config.algo.kl.coef and not config.model.lora.rank:
            self.reference = reference_copy(self.policy, runtime.dtype)
            if runtime.compiles(config.model.compile):
                compile_layers(self.reference)
            freeze(self.reference, runtime)

        self.teacher: Teacher | None = None
        if config.algo.distill.coef:
            self.teacher, self.fingerprints["teacher.name"] = load_teacher(config, runtime, prompts, self.policy)

        per_step = config.train.epochs * config.train.minibatches
        policy_steps = max(total_steps - self.critic_warmup_steps, 1)
        learner_for = partial(make_learner, model=config.model, train=config.train, runtime=runtime)
        lr = config.train.lr or 0.0
        self.learners = {"model": learner_for(self.policy, lr=lr, total_updates=policy_steps * per_step)}

        self.critic: ValueModel | None = None
        if critic_source:
            self.critic = ValueModel(load_value_model(critic_source, dtype, mapped=runtime.sharded))
            last_token = min(len(prompts.tokenizer), len(self.policy.model.get_input_embeddings().weight)) - 1
            require_embeddings(self.critic.model, prompts.tokenizer, [[last_token]], critic_source.key)
            if config.model.lora.rank:  # Otherwise a checkpoint holds all of it.
                self.fingerprints["critic.name"] = weights_fingerprint(self.critic.model)
            make_trainable(
                self.critic, config.model, config.seed, runtime, prompts.max_length(self.critic.model.config)
            )
            self.learners["critic"] = learner_for(
                self.critic, lr=config.critic.lr, total_updates=total_steps * per_step
            )

    def add_reference_and_values(self, batch: Batch) -> Batch:
        """Adds what the reference, critic and teacher say of each token, and the trainer's own figure if asked."""
        examples = batch.all_examples
        if self.correction and self.old_logprobs.can_wait:
            batch = replace(batch, pending_correction=self.correction)
        elif self.correction or self.algo.recompute_logprobs:
            batch = batch.with_old(batch.spread(infer(self.policy, examples, self.runtime)), self.correction)
        if self.algo.kl.coef:
            batch = replace(batch, ref=batch.spread(self._reference_logprobs(examples)))
        if self.critic:
            batch = replace(batch, values=batch.spread(infer(self.critic, examples, self.runtime)))
        if self.teacher and self.algo.distill.form == "sampled":
            batch = replace(batch, teacher=batch.spread(infer(self.teacher, examples, self.runtime)))
        return batch

    def _reference_logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        if self.reference:
            return infer(self.reference, examples, self.runtime)
        with without_lora(self.policy):
            return infer(self.policy, examples, self.runtime)


def load_policy(
    config: TrainConfig, dtype: torch.dtype, prompts: Prompts, *, mapped: bool = False
) -> tuple[Policy, str]:
    """The starting model, and its fingerprint."""
    policy = Policy(load_language_model(Source.of(config.model), dtype, mapped=mapped), config.rollout.temperature)
    prompt_ids = (prompt.ids for prompt in chain(prompts.data.train or (), prompts.data.eval or ()))
    require_embeddings(policy.model, prompts.tokenizer, prompt_ids, "model.name")
    return policy, weights_fingerprint(policy.model)


def _critic_source(name: str | None, policy: ModelConfig, prompts: Prompts) -> Source:
    if not name:
        return Source.of(policy)
    source = Source("critic.name", name, trust_remote_code=policy.trust_remote_code)
    if load_tokenizer(source).get_vocab() != prompts.tokenizer.get_vocab():
        raise UserError(
            "critic.name: its tokenizer is not the policy's, and a critic reads the policy's tokens. "
            "Give one that shares it, or leave the key out."
        )
    if (context := context_length(source.config())) and context < prompts.max_length(source.config()):
        raise UserError(
            f"critic.name: its context is {context} tokens. "
            "Lower data.max_prompt_tokens so that a prompt and its completion fit."
        )
    return source
