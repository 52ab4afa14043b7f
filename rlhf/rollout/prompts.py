"""A run's prompts, as its model's tokenizer and context allow them, and the columns that its code may read."""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import CodeType

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlhf.chat.template import is_for_episodes_only
from rlhf.config.schema.data import DataConfig
from rlhf.config.schema.fields import FROM_PYTHON
from rlhf.config.schema.inference import InferenceConfig, ScoredInferenceConfig
from rlhf.config.schema.model import ModelConfig
from rlhf.config.schema.rewards import ExactSource, FunctionSource, JudgeSource, MathSource, ModelSource
from rlhf.config.schema.stages import TrainConfig
from rlhf.data.columns.names import plain_name
from rlhf.data.prompt_format import placeholder_names
from rlhf.data.prompts import PromptData, PromptSet, load_prompts
from rlhf.data.reward_model import ScoringFormat
from rlhf.errors import UserError
from rlhf.models.loading.source import Source, context_length
from rlhf.models.loading.tokenizer import load_tokenizer
from rlhf.models.packed.batching import max_packable_length
from rlhf.rewards.math.references import accepted_answers
from rlhf.runs.code import code_files, own_sources
from rlhf.types import NO_OBJECTS, Messages, Prompt, Row, UserObjects

NO_LIMIT = 2**20  # For a model that names no context length.
ENDLESS = 2**62
MOST_EVALUATED = 100_000
"""Without data. An evaluation holds all of its episodes in memory."""


@dataclass(frozen=True)
class Prompts:
    tokenizer: PreTrainedTokenizerBase
    config: DataConfig
    data: PromptData
    max_prompt_tokens: int
    max_new_tokens: int
    context: int
    vocabulary: int
    """The tokens that the model has embeddings for."""
    episode_tokens: int | None = None
    """With an environment, the most tokens after a prompt."""

    @property
    def training(self) -> PromptSet:
        assert self.data.train is not None  # Only `rlhf eval` can do without.
        return self.data.train

    def max_length(self, model_config: PreTrainedConfig) -> int:
        """A bound on a prompt with its completion. It is exact if the model's limits make that worth finding out."""
        if self.episode_tokens:  # The environment may add to any prompt.
            return min(self.max_prompt_tokens + self.episode_tokens, self.context)
        bound = self.max_prompt_tokens + self.max_new_tokens
        limits = (max_packable_length(model_config), context_length(model_config))
        if any(limit and limit < bound for limit in limits):
            return self._longest_prompt + self.max_new_tokens
        return bound

    @cached_property
    def _longest_prompt(self) -> int:
        return self.data.longest()


class BlankPrompts(PromptSet):
    """Stands in for data where the environment sets every task itself."""

    def __init__(self, count: int, system_prompt: str | None) -> None:
        super().__init__([], seed=0, shuffle=False)
        self._count = count
        messages: Messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._prompt = Prompt(messages, messages, "", [])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Prompt:
        return self._prompt

    def row(self, index: int) -> Row:
        return {}

    def first(self, most: int | None) -> list[Prompt]:
        count = min(self._count, most or self._count)
        if count > MOST_EVALUATED:
            raise UserError(
                f"An environment has no last task, so this would evaluate on {count:,} of them, and the limit is "
                f"{MOST_EVALUATED:,}. Lower eval.max_prompts."
            )
        return [self._prompt] * count

    def __iter__(self) -> Iterator[Prompt]:
        """They are all the same, and may be endless."""
        yield self._prompt


def read_prompts(
    config: TrainConfig | InferenceConfig,
    objects: UserObjects = NO_OBJECTS,
    model: ModelConfig | None = None,
    data: DataConfig | None = None,
) -> Prompts:
    """`model` and `data` take the place of the config's."""
    scored = config if isinstance(config, TrainConfig | ScoredInferenceConfig) else None
    model = model or config.model
    data = data or (scored.data if scored else DataConfig())
    env, max_new_tokens = config.env, config.rollout.max_new_tokens
    source = Source.of(model)
    model_config = source.config()
    context = context_length(model_config) or NO_LIMIT
    if max_new_tokens >= context:
        raise UserError(
            f"rollout.max_new_tokens={max_new_tokens} leaves no room for a prompt in a context of {context}. Lower it."
        )
    limit = min(data.max_prompt_tokens or context, context - max_new_tokens)
    tokenizer = load_tokenizer(source, model.chat_template)
    episode_tokens = None
    if env.is_set:
        episode_tokens = env.max_tokens or context
        if tokenizer.chat_template:  # An episode is a conversation.
            data = replace(data, chat=not is_for_episodes_only(tokenizer.chat_template))

    has_training_data = data.train or objects.rows is not None
    if has_training_data or data.held_out_sets:
        rewards = scored.reward.values() if scored else ()
        checks_answers = any(isinstance(reward, MathSource | ExactSource) for reward in rewards)
        functions = [*(objects.functions or {}).values(), objects.estimator, objects.loss]
        loaded = load_prompts(
            data,
            tokenizer,
            max_tokens=limit,
            seed=config.seed,
            template_kwargs=model.chat_template_kwargs,
            rows=objects.rows,
            eval_rows=objects.eval_rows,
            columns_set_the_task=env.has_class,
            names_in_code=partial(names_in_code, config, functions),
            read_answer=accepted_answers if checks_answers else None,
        )
    else:
        loaded = PromptData(None, _blank_held_out(data), longest=lambda: 0)
    if episode_tokens and not has_training_data:
        loaded = replace(loaded, train=BlankPrompts(ENDLESS, data.system_prompt))
    vocabulary = getattr(model_config.get_text_config(), "vocab_size", len(tokenizer))
    return Prompts(tokenizer, data, loaded, limit, max_new_tokens, context, vocabulary, episode_tokens)


def _blank_held_out(data: DataConfig) -> PromptSet | None:
    if isinstance(data.holdout, float):
        raise UserError("Without data.train, data.holdout is a number of episodes to evaluate on, and no fraction.")
    return BlankPrompts(data.holdout, data.system_prompt) if data.holdout else None


def names_in_code(config: TrainConfig | InferenceConfig, objects: Iterable[object] = ()) -> set[str] | None:
    """The columns that a run's code may read, as plain names, or None for any. None of that code is run to find out.

    `objects` are the functions that were given from Python.
    """
    if not isinstance(config, TrainConfig | ScoredInferenceConfig) or config.env.has_class:
        return None
    files = code_files(config)
    texts = [text for given in objects for text in _texts_in_object(given, set())]
    for key, file in files.items():
        for source in own_sources(file) if not key.startswith("env.") else ():  # Tools get no columns.
            with suppress(SyntaxError, ValueError):  # Loading it will say what is wrong.
                texts += _texts_in_code(compile(source, file, "exec"))
    for name, reward in config.reward.items():
        if isinstance(reward, FunctionSource):
            path = reward.path or FROM_PYTHON
            if f"reward.{name}" not in files and not path.startswith((FROM_PYTHON, "rlhf.")):
                return None  # A library's function.
            texts += re.findall(r"[\w -]+", repr(reward.kwargs))
        elif isinstance(reward, JudgeSource):
            texts += placeholder_names(reward.template or "")
        elif isinstance(reward, ModelSource):
            texts += _read_by_reward_model(name, reward)
    return {plain_name(name) for text in texts for name in (text, *placeholder_names(text))}


def _read_by_reward_model(name: str, reward: ModelSource) -> list[str]:
    source = Source(f"reward.{name}.name", reward.name, reward.revision, reward.trust_remote_code)
    recorded = ScoringFormat.recorded_in(load_tokenizer(source))
    return [*placeholder_names(recorded.prompt_template or ""), *recorded.context_columns.values()] if recorded else []


def _texts_in_code(code: CodeType) -> Iterator[str]:
    """A column is read as a parameter, or by its name in quotes."""
    yield from code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    constants = list(code.co_consts)
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _texts_in_code(constant)
        elif isinstance(constant, tuple | frozenset):
            constants.extend(constant)


def _texts_in_object(value: object, seen: set[int]) -> Iterator[str]:
    """Those of a function, and of the texts and functions that it is made with or that it calls in its module."""
    if id(value) in seen:
        return
    seen.add(id(value))
    inner: list[object] = []
    if isinstance(value, str):
        yield value
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        inner = [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        yield from _texts_in_code(value.__code__)
        used = [value.__globals__[name] for name in _names_used(value.__code__) if name in value.__globals__]
        inner = [*inspect.getclosurevars(value).nonlocals.values(), *(value.__defaults__ or ())]
        inner += [one for one in used if getattr(one, "__module__", value.__module__) == value.__module__]
    elif callable(value) and not inspect.isclass(value):
        members = [*vars(type(value)).values(), *getattr(value, "__dict__", {}).values()]
        inner = [member for member in members if isinstance(member, str) or inspect.isfunction(member)]
    for one in inner:
        yield from _texts_in_object(one, seen)


def _names_used(code: CodeType) -> set[str]:
    nested = (_names_used(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)
