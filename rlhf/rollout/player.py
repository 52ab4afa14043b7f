"""How a prompt becomes an episode: one turn, or a conversation with an environment."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Protocol

from rlhf.chat.chat_format import ChatFormat
from rlhf.config.schema.env import EnvConfig
from rlhf.config.schema.inference import ScoredInferenceConfig
from rlhf.config.schema.stages import TrainConfig
from rlhf.envs.base import Environment
from rlhf.envs.pool import Environments
from rlhf.envs.tools import Function
from rlhf.errors import UserError
from rlhf.rollout.conversation import Conversation, Rules
from rlhf.rollout.interleaving import Steps, sampled
from rlhf.rollout.prompts import Prompts
from rlhf.runtime.distributed.processes import Processes
from rlhf.sampling.base import Request, Sampling
from rlhf.types import Episode, Messages, Prompt


@dataclass(frozen=True)
class Attempt:
    """An episode that is yet to be played."""

    steps: Steps[Episode]
    environment: Environment | None = None

    @property
    def instance(self) -> object:
        return self.environment.instance if self.environment else None

    def release(self) -> None:
        """Once the rewards have seen the instance."""
        if self.environment:
            self.environment.release()


class Player(Protocol):
    is_seeded: bool
    """Whether the environment's seed can change the task."""
    tool_tokens: int
    """What describing the tools adds to a prompt."""

    def attempts(
        self,
        prompt: Prompt,
        keys: Sequence[int],
        seed: int,
        sampling: Sampling,
        keeps_instances: bool = False,
        is_held_out: bool = False,
    ) -> list[Attempt]:
        """A group: one attempt for each of the sampler's keys."""


class OneTurn:
    is_seeded = False
    tool_tokens = 0

    def attempts(
        self,
        prompt: Prompt,
        keys: Sequence[int],
        seed: int,
        sampling: Sampling,
        keeps_instances: bool = False,
        is_held_out: bool = False,
    ) -> list[Attempt]:
        def play(key: int) -> Steps[Episode]:
            completion = yield from sampled(Request(prompt.input, key, sampling))
            text = sampling.stop.text(prompt, list(completion.ids))
            return Episode.of(prompt, replace(completion, text=text))

        return [Attempt(play(key)) for key in keys]


class WithEnvironment:
    def __init__(self, environments: Environments, chat: ChatFormat, config: EnvConfig, prompts: Prompts) -> None:
        self._environments = environments
        self._rules = Rules(chat, config, prompts)
        self.is_seeded = config.has_class
        question: Messages = [{"role": "user", "content": "Hi"}]
        self.tool_tokens = len(chat.prompt(question, environments.tools)[1]) - len(chat.prompt(question, [])[1])

    def attempts(
        self,
        prompt: Prompt,
        keys: Sequence[int],
        seed: int,
        sampling: Sampling,
        keeps_instances: bool = False,
        is_held_out: bool = False,
    ) -> list[Attempt]:
        attempts = []
        for key in keys:
            environment = self._environments.new(keeps_instances, is_held_out)
            conversation = Conversation(environment, self._environments.run, self._rules, prompt)
            attempts.append(Attempt(conversation.play(seed, key, sampling), environment))
        return attempts


def open_player(
    config: TrainConfig | ScoredInferenceConfig,
    prompts: Prompts,
    processes: Processes,
    stack: ExitStack,
    tools: Sequence[Function] = (),
    env: object = None,
) -> Player:
    """Every process calls this together. `tools` and `env` are the arguments of `rlhf.train`."""
    if not config.env.is_set:
        return OneTurn()
    chat = ChatFormat(
        prompts.tokenizer,
        config.model.chat_template_kwargs,
        control_tokens=config.data.control_tokens,
        ignored=config.data.ignore_columns,
    )

    def start() -> Environments:
        environments = Environments(config.env, tools, env)
        stack.callback(environments.close)
        return environments

    environments = processes.on_each(start)
    needs_reward = isinstance(config, TrainConfig) or config.needs_reward
    if needs_reward and not environments.gives_rewards and list(config.reward) == ["env"]:
        raise UserError(
            "reward is required, because the environment gives none. Give its class a get_reward method, "
            "or add a source such as reward.mine.path=file.py:function."
        )
    return WithEnvironment(environments, chat, config.env, prompts)
