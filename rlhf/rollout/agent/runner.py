"""Plays a row with the user's agent: gives it a key to the endpoint, and answers its calls from the sampler."""

import os
import secrets
from collections import Counter
from concurrent.futures import Future
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass, replace

from rlhf.chat.messages import as_question, with_variables_of
from rlhf.config.schema.inference import InferenceConfig
from rlhf.config.schema.stages import TrainConfig
from rlhf.data.prompt_format import split_started_reply
from rlhf.endpoint.calls import ApiError, Call, ChatRequest, Reply
from rlhf.endpoint.replies import ReplyFormat
from rlhf.endpoint.server import Endpoint
from rlhf.envs.agent import NO_KEY, Activity, AgentPool
from rlhf.envs.base import EnvironmentFailure
from rlhf.errors import UserError
from rlhf.rollout.agent.row import agent_row
from rlhf.rollout.agent.tree import CallTree, Context, Node, gist
from rlhf.rollout.episode import ChatRunner, turn_key
from rlhf.rollout.prompts import Prompts
from rlhf.rollout.scheduler import EpisodeScheduler, Steps, awaited, sampled
from rlhf.runtime.distributed.processes import Processes
from rlhf.runtime.seeds import derive_seed
from rlhf.sampling.base import SamplingParams, SamplingRequest
from rlhf.types import Episode, FinishReason, Prompt, UserObjects

MODEL_NAME = "policy"
"""What `/v1/models` lists. A call may name any model."""
KEY_PREFIX = "rlhf-episode-"


class AgentRunner(ChatRunner):
    """Each process has an endpoint of its own, which all of its episodes share."""

    def __init__(
        self,
        config: TrainConfig | InferenceConfig,
        prompts: Prompts,
        processes: Processes,
        stack: ExitStack,
        objects: UserObjects,
    ) -> None:
        """Every process makes it together."""
        super().__init__(config, prompts)
        self.format = ReplyFormat(self.renderer, prompts.tokenizer)
        self._sessions: dict[str, Session] = {}
        """By API key."""
        self._endpoint = stack.enter_context(closing(Endpoint(self._session, MODEL_NAME)))
        self._agents = processes.on_each(
            lambda: stack.enter_context(closing(AgentPool(config.env, objects.agent, self._endpoint.base_url)))
        )

    def play(
        self, prompt: Prompt, key: int, sampling: SamplingParams, scheduler: EpisodeScheduler, seed: int
    ) -> Steps[Episode]:
        """`key` picks the sampler's random numbers, and `seed` the agent's."""
        api_key = KEY_PREFIX + secrets.token_urlsafe(24)
        session = self._sessions[api_key] = Session(self, scheduler, prompt, key, sampling)
        arguments = agent_row(prompt, seed), self._endpoint.base_url, api_key
        reward, failure = None, None
        try:
            reward = yield from awaited(self._agents.play(arguments, seed, session.activity))
        except EnvironmentFailure as error:
            failure = error
        del self._sessions[api_key]
        return session.end(reward, failure)

    def _session(self, api_key: str) -> "Session | None":
        session, exported = self._sessions.get(api_key), os.environ.get("OPENAI_API_KEY", "")
        if exported.startswith(KEY_PREFIX) and self.config.concurrency != 1:
            raise ApiError(
                "The agent put its key in OPENAI_API_KEY, which episodes on threads share, so a call could be trained "
                "in another episode. Pass api_key to the client, or set env.concurrency=1.",
                401,
                "invalid_api_key",
            )
        if session is None and api_key in (NO_KEY, exported):
            raise ApiError(
                "This client took its key from OPENAI_API_KEY, so the trainer keeps its calls from OpenAI. Give it the "
                "base_url and api_key that the agent gets. A client for another model needs its own base_url, and "
                "its key under another name.",
                401,
                "invalid_api_key",
            )
        return session


@dataclass
class Exchange:
    """A request, which is sampled once however often it is sent."""

    call: Call
    """Its latest sending."""
    context: Context
    forced: list[int]
    """The start of a call that it demands."""
    level: int
    first_repeat: int
    samples: dict[SamplingRequest, Future]
    """One for each of its `n` choices."""
    has_arrived: bool = False
    """Its reply has reached the agent."""


class Session:
    """One episode's side of the endpoint. `__call__` runs on the server's thread, and the rest on the sampler's."""

    def __init__(
        self, runner: AgentRunner, scheduler: EpisodeScheduler, row: Prompt, key: int, sampling: SamplingParams
    ) -> None:
        self.activity = Activity()
        self._runner, self._scheduler, self._key, self._sampling = runner, scheduler, key, sampling
        self._row, self._asked = row, as_question(row.content)
        self._tree = CallTree(runner, row)
        self._exchanges: list[Exchange] = []
        self._repeats: Counter[int] = Counter()
        """The samples so far, by their content."""
        self._plain_keys: list[int] = []
        """Those of the calls that `env.tools` would have made too."""
        self._level = self._tool_calls = self._malformed = 0
        self._refusal: ApiError | None = None
        """Of the last call."""
        self._is_over = False

    def __call__(self, call: Call) -> None:
        self.activity.waiting.add(call)
        if self._is_over:
            call.fail(_ended())
        else:
            self._scheduler.submit(self._answer(call))

    def end(self, reward: float | None, failure: EnvironmentFailure | None) -> Episode:
        """A reply that never reached the agent is no part of the episode."""
        self._is_over = True
        for call in self.activity.waiting.copy():
            call.fail(_ended())
        nodes = self._tree.nodes
        if not nodes:
            refused = f" Its last call was refused: {self._refusal}" if self._refusal else ""
            problem = str(failure or f"The agent got no reply from the model at its base URL.{refused}")
            return Episode(
                replace(self._row, content=self._asked), [], "env_error", [], failure=problem, has_agent=True
            )

        turns, last = self._tree.turns(), nodes[-1]
        turns[-1] = replace(turns[-1], reward=reward)
        root = last.context.root
        return Episode(
            root,
            turns,
            "env_error" if failure else self._finish_reason(last),
            last.conversation[len(split_started_reply(root.content)[0]) :],
            self._tool_calls + self._malformed,
            self._malformed,
            str(failure) if failure else None,
            tools=last.context.tools,
            is_blameless=bool(failure and failure.blameless),
            has_agent=True,
            is_tree=not self._tree.is_chain,
        )

    def _finish_reason(self, last: Node) -> FinishReason:
        code = self._refusal and self._refusal.code
        if code == "max_turns":
            return "max_turns"
        return "length" if code == "context_length_exceeded" else last.completion.finish_reason

    def _answer(self, call: Call) -> Steps[None]:
        try:
            if not self._is_over:
                yield from self._reply(call, self._sent_before(call) or self._begin(call))
        except (ApiError, UserError) as error:
            self._refusal = error if isinstance(error, ApiError) else ApiError(str(error))
            call.fail(self._refusal)
        self.activity.waiting.discard(call)

    def _sent_before(self, call: Call) -> Exchange | None:
        """An SDK says that it is trying again. Any other client has left its first sending without an answer."""
        equal = [exchange for exchange in self._exchanges if exchange.call.request == call.request]
        abandoned = [exchange for exchange in equal if exchange.call.is_abandoned]
        if not (abandoned or (equal and call.retries)):
            return None
        exchange = (abandoned or equal)[-1]
        exchange.call = call
        return exchange

    def _begin(self, call: Call) -> Exchange:
        runner, request, limit = self._runner, call.request, self._runner.config.turn_limit
        if limit and self._repeats.total() + request.n > limit:
            raise ApiError(f"An episode has at most {limit} replies, the limit from env.max_turns.", code="max_turns")
        runner.format.check_size(request, runner.prompts.context)
        context = self._tree.context(with_variables_of(self._asked, request.messages), request.tools)
        forced = runner.format.forced_start(request)
        read = context.input.with_ids(context.input.ids + forced) if forced else context.input
        runner.require_embeddings(read.ids)
        room = runner.format.max_new_tokens(request, len(read), self._most_tokens(context))
        sampling = runner.limited(self._sampling, min(room, self._sampling.stop.max_new_tokens), request.stop)

        content = derive_seed(read.key, str(read.ids), sampling.stop.max_new_tokens, *request.stop)
        repeat = self._repeats[content]
        self._repeats[content] += request.n
        keys = [derive_seed(self._key, content, count) for count in range(repeat, repeat + request.n)]
        if self._is_plain(request, context):
            keys[0] = turn_key(self._key, len(self._plain_keys))
            self._plain_keys.append(keys[0])
        requests = [SamplingRequest(read, key, sampling) for key in keys]
        samples = {one: self._scheduler.submit(sampled(one)) for one in requests}
        self._exchanges.append(Exchange(call, context, forced, self._level + 1, repeat, samples))
        return self._exchanges[-1]

    def _most_tokens(self, context: Context) -> int:
        """Of a branch, with its start."""
        prompts = self._runner.prompts
        start = min(len(context.root.ids), prompts.max_prompt_tokens)
        return min(start + (self._runner.config.max_tokens or prompts.context), prompts.context)

    def _is_plain(self, request: ChatRequest, context: Context) -> bool:
        """Whether `env.tools` would make this call next. It alone then gets that call's random numbers."""
        is_shorter = request.max_tokens and request.max_tokens < self._sampling.stop.max_new_tokens
        if is_shorter or request.stop or request.must_call:
            return False
        if not self._plain_keys:
            return gist(context.messages) == gist(self._asked)
        follows = context.parent is not None and context.parent.key == self._plain_keys[-1]
        return follows and context.messages[-1]["role"] == "tool"

    def _reply(self, call: Call, exchange: Exchange) -> Steps[None]:
        context, nodes, choices = exchange.context, [], []
        opened = replace(context.root, opening=context.opening)
        for repeat, (request, future) in enumerate(exchange.samples.items(), exchange.first_repeat):
            completion = yield from awaited(future)
            choices.append(self._runner.format.choice(call.request, context.input.ids, exchange.forced, completion))
            completion = replace(
                completion, text=request.sampling.stop.text(opened, [*exchange.forced, *completion.ids])
            )
            message = deepcopy(choices[-1].message)
            nodes.append(Node(context, request.prompt, completion, message, request.key, exchange.level, repeat))
        has_arrived = call.reply(Reply(choices, len(nodes[0].input)))

        if has_arrived and not exchange.has_arrived:
            exchange.has_arrived, self._refusal = True, None
            self._level = max(self._level, exchange.level)
            self._tool_calls += sum(len(choice.message.get("tool_calls", [])) for choice in choices)
            self._malformed += sum(choice.malformed for choice in choices)
            self.activity.replies += 1
            for node in nodes:
                self._tree.add(node)


def _ended() -> ApiError:
    return ApiError("The episode of this API key has ended.", 401, "invalid_api_key")
