"""`rlhf train`: reinforcement learning."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from rlhf.algo.estimation import Estimator
from rlhf.algo.losses import Loss
from rlhf.config.schema.stages import DpoConfig, RmConfig, SftConfig, TrainConfig
from rlhf.data.splits import EvalRows
from rlhf.envs.tools import Function
from rlhf.memory.plan import plan_memory
from rlhf.rollout.episode import EpisodeRunner, open_player
from rlhf.rollout.prompts import Prompts, read_training_prompts
from rlhf.runs.logs import Run
from rlhf.runs.paths import absolute_paths
from rlhf.runtime.distributed.groups import ProcessGroups
from rlhf.runtime.runtime import Runtime
from rlhf.training.dpo.training import DpoTraining
from rlhf.training.remote import RemoteWorker, SamplerProcess
from rlhf.training.reward_model import RewardModelTraining
from rlhf.training.rl.advantages import load_estimator
from rlhf.training.rl.loop import PolicyTraining
from rlhf.training.sft import SftTraining
from rlhf.training.trainer import drive, open_and_run, take_part
from rlhf.types import Callback, RewardFunction


def train(
    config: TrainConfig,
    *,
    rows: object = None,
    eval_rows: EvalRows | None = None,
    functions: Mapping[str, RewardFunction] | None = None,
    estimator: Estimator | None = None,
    loss: Loss | None = None,
    tools: Sequence[Function] = (),
    env: object = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """The keywords are the objects that `rlhf.train` was given in place of paths."""

    def read() -> Prompts:
        return read_training_prompts(config, rows, eval_rows, [*(functions or {}).values(), estimator, loss])

    def start_player(prompts: Prompts, runtime: Runtime, stack: ExitStack) -> EpisodeRunner:
        return open_player(config, prompts, runtime.processes, stack, tools, env)

    def build(runtime: Runtime, stack: ExitStack, samplers: RemoteWorker | None = None) -> PolicyTraining:
        prompts = read()  # Before any of the user's code, which may change the working directory.
        chosen = estimator or load_estimator(config.algo.estimator)
        player = samplers.open(runtime) if samplers else start_player(prompts, runtime, stack)
        plan_memory(config, runtime, prompts.training, player.tool_tokens)
        return PolicyTraining(config, runtime, stack, prompts, player, chosen, functions, loss)

    def train_or_sample(stack: ExitStack) -> Run:
        link = ProcessGroups(config.rollout.processes, config.train.device)
        if link.is_sampler:
            stack.enter_context(absolute_paths(config))
            return SamplerProcess(config, link, stack, read, start_player, functions).serve()
        samplers = RemoteWorker(link)
        with_samplers = partial(build, samplers=samplers)
        return samplers.direct(lambda: open_and_run(config, "train", label, with_samplers, callbacks, stack, link.team))

    label = f"{config.task}-{config.algo.name}" if config.task else config.algo.name
    if config.rollout.processes:
        return take_part(config, train_or_sample)
    return drive(config, "train", label, build, callbacks)


def sft(config: SftConfig, *, callbacks: Sequence[Callback] = (), **data: Any) -> Run:
    return drive(config, "sft", "sft", lambda runtime, _: SftTraining(config, runtime, **data), callbacks)


def rm(config: RmConfig, *, callbacks: Sequence[Callback] = (), **data: Any) -> Run:
    return drive(config, "rm", "rm", lambda runtime, _: RewardModelTraining(config, runtime, **data), callbacks)


def dpo(config: DpoConfig, *, callbacks: Sequence[Callback] = (), **data: Any) -> Run:
    return drive(config, "dpo", "dpo", lambda runtime, _: DpoTraining(config, runtime, **data), callbacks)
