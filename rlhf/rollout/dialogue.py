"""A model's replies to what a person types: as one conversation with tools, or as text that it continues."""

import contextlib
import logging

from rlhf.chat.chat_format import ChatFormat
from rlhf.chat.messages import as_question
from rlhf.chat.renderer import Renderer
from rlhf.config.schema.env import EnvConfig
from rlhf.envs.base import Action, EnvironmentFailure, Opening, Outcome
from rlhf.envs.pool import Environments
from rlhf.errors import UserError
from rlhf.rollout.conversation import Conversation, Rules
from rlhf.rollout.interleaving import Steps
from rlhf.rollout.player import OneTurn
from rlhf.rollout.prompts import Prompts
from rlhf.sampling.base import Sampling
from rlhf.types import Episode, Messages, Prompt, Record, Row

logger = logging.getLogger(__name__)


class Continuations:
    """For a model without a chat template. Each text stands alone, as a prompt does in training."""

    def __init__(self, prompts: Prompts, system_prompt: str | None) -> None:
        self._renderer, self._max_tokens = Renderer(prompts.tokenizer), prompts.max_prompt_tokens
        self._start = f"{system_prompt}\n\n" if system_prompt else ""

    def reply(self, text: str, key: int, sampling: Sampling) -> Steps[Episode]:
        content = self._start + text
        prompt = Prompt(text, content, *self._renderer.prompt(content))
        if not 0 < len(prompt.ids) <= self._max_tokens:
            raise _does_not_fit(len(prompt.ids), self._max_tokens)
        (attempt,) = OneTurn().attempts(prompt, [key], 0, sampling)
        return (yield from attempt.steps)

    def forget(self) -> None:
        pass


class Dialogue:
    """Each reply is an episode whose prompt is the conversation so far."""

    def __init__(
        self, environments: Environments, chat: ChatFormat, env: EnvConfig, prompts: Prompts, system_prompt: str | None
    ) -> None:
        self._environments, self._rules = environments, Rules(chat, env, prompts)
        self._system: Messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._exchanges: list[Messages] = []
        self._tools = _Tools(environments)

    def reply(self, text: str, key: int, sampling: Sampling) -> Steps[Episode]:
        question = as_question(text)
        messages = self._what_fits(question)
        conversation = Conversation(self._tools, self._environments.run, self._rules, Prompt(text, messages, "", []))
        episode = yield from conversation.play(key, key, sampling)
        if episode.failure:
            self.forget()
            raise UserError(f"{episode.failure} The conversation starts again.")
        self._exchanges.append([*question, *(episode.messages or [])])
        return episode

    def forget(self) -> None:
        self._environments.run(self._tools.end()).result()
        self._tools, self._exchanges = _Tools(self._environments), []

    def _what_fits(self, question: Messages) -> Messages:
        """The conversation, without as many of its oldest exchanges as the context has no room for."""
        for dropped in range(len(self._exchanges) + 1):
            history = [message for exchange in self._exchanges[dropped:] for message in exchange]
            messages = [*self._system, *history, *question]
            _, ids = self._rules.chat.prompt(messages, self._environments.tools)
            if len(ids) <= self._rules.max_prompt_tokens:
                if dropped:
                    logger.info("The context is full, so the model no longer sees the start of the conversation.")
                del self._exchanges[:dropped]
                return messages
        raise _does_not_fit(len(ids), self._rules.max_prompt_tokens)


class _Tools:
    """An environment that lasts through a conversation's episodes. It answers calls, and the person does the rest."""

    instance = None

    def __init__(self, environments: Environments) -> None:
        self._environment = environments.new() if environments.tools else None
        self._schemas: list[Record] = []

    async def reset(self, messages: Messages, columns: Row, seed: int) -> Opening:
        if self._environment and not self._schemas:
            self._schemas = (await self._environment.reset(list(messages), columns, seed)).tools
        return Opening(messages, self._schemas)

    async def step(self, action: Action) -> Outcome:
        if self._environment and (action.calls or action.malformed):
            return await self._environment.step(action)
        return Outcome([], terminated=True)

    async def close(self) -> None:
        pass

    def release(self) -> None:
        pass

    async def end(self) -> None:
        if self._environment:
            with contextlib.suppress(EnvironmentFailure):  # It would only have given a reward.
                await self._environment.close()


def _does_not_fit(tokens: int, limit: int) -> UserError:
    return UserError(f"That makes a prompt of {tokens} tokens, and beside rollout.max_new_tokens {limit} fit.")
