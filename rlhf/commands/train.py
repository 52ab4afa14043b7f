"""`rlhf train`: reinforcement learning."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from rlhf.algo.estimation import Estimator
from rlhf.config.schema import TrainConfig
from rlhf.memory.plan import plan_memory
from rlhf.rollout.environments.tools import Function
from rlhf.rollout.player import open_player
from rlhf.rollout.prompts import read_prompts
from rlhf.runs.result import Run
from rlhf.runtime.runtime import Runtime
from rlhf.training.advantages import load_estimator
from rlhf.training.driver import drive
from rlhf.training.rl import PolicyTraining
from rlhf.types import Callback, RewardFunction


def train(
    config: TrainConfig,
    *,
    rows: object = None,
    functions: Mapping[str, RewardFunction] | None = None,
    estimator: Estimator | None = None,
    tools: Sequence[Function] = (),
    env: object = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """The keywords are the objects that `rlhf.train` was given in place of paths."""

    def build(runtime: Runtime, stack: ExitStack) -> PolicyTraining:
        chosen = estimator or load_estimator(config.algo.estimator)
        prompts = read_prompts(config.model, config.data, config.rollout.max_new_tokens, config.seed, rows, config.env)
        player = open_player(config, prompts, runtime.processes, stack, tools, env)
        plan_memory(config, runtime, prompts.training, player.tool_tokens)
        return PolicyTraining(config, runtime, stack, prompts, player, chosen, functions)

    label = f"{config.task}-{config.algo.name}" if config.task else config.algo.name
    return drive(config, "train", label, build, callbacks)
