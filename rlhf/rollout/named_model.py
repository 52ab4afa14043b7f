"""The model that `eval`, `generate` or `chat` is given: a hub id, a folder, an adapter, a run or a checkpoint."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlhf.config.schema.data import DataConfig
from rlhf.config.schema.inference import InferenceConfig, ScoredInferenceConfig
from rlhf.config.schema.model import ModelConfig
from rlhf.data.reward_model import ScoringFormat
from rlhf.data.splits import EvalRows
from rlhf.errors import UserError
from rlhf.models.loading.source import Source
from rlhf.models.loading.tokenizer import load_tokenizer, require_embeddings
from rlhf.models.loading.weights import load_language_model
from rlhf.models.placement import frozen_copy, prepare_model
from rlhf.models.policy import Policy
from rlhf.rewards.manager import RewardManager
from rlhf.rollout.prompts import answer_reader, names_in_code, read_prompts
from rlhf.runs.checkpoint.manifest import is_checkpoint
from rlhf.runs.checkpoint.rebuild import model_config, rebuild_model
from rlhf.runs.checkpoint.store import read_checkpoint
from rlhf.runs.folder import RunFolder
from rlhf.runs.paths import directory_of_checkpoint, seen_from_here
from rlhf.runtime.runtime import Runtime
from rlhf.types import Prompt, RewardFunction

logger = logging.getLogger(__name__)


class NamedModel:
    """Making one reads the tokenizer and the prompts. `load` puts the model together."""

    def __init__(
        self,
        key: str,
        named: ModelConfig,
        data: DataConfig,
        config: InferenceConfig,
        rows: object = None,
        eval_rows: EvalRows | None = None,
        functions: Mapping[str, RewardFunction] | None = None,
    ) -> None:
        self.name, self.config, self._checkpoint = named.name, config, None
        folder = Path(named.name).expanduser()
        run = RunFolder(folder)
        if run.has_final_model:
            named = replace(named, name=str(run.model))
        elif run.is_run or is_checkpoint(folder):
            self._checkpoint = read_checkpoint(folder)
            logger.info("%s: taking the checkpoint of step %d.", folder, self._checkpoint[1]["step"])
            start = model_config(self._checkpoint[1])
            self._directory = directory_of_checkpoint(folder, self._checkpoint[1])
            template = named.chat_template or (
                start.chat_template and seen_from_here(start.chat_template, self._directory)
            )
            named = replace(
                named, name=seen_from_here(start.name, self._directory), revision=start.revision, chat_template=template
            )
        self._source = replace(Source.of(named), key=key)
        if self._is_scorer():
            raise UserError(f"{key}: {self.name!r} scores text and cannot write any. Use it as reward.model.name.")
        in_code = partial(names_in_code, config, (functions or {}).values())
        self.prompts = read_prompts(
            named,
            data,
            config.rollout.max_new_tokens,
            config.seed,
            rows,
            config.env,
            eval_rows,
            in_code,
            answer_reader(config),
        )
        self.tokenizer = self.prompts.tokenizer

    def rewards(
        self,
        config: ScoredInferenceConfig,
        columns: list[str],
        runtime: Runtime,
        functions: Mapping[str, RewardFunction] | None = None,
    ) -> RewardManager:
        """Each model has its own, since a reward function may decode `completion_ids`."""
        return RewardManager(
            config.reward,
            config.score,
            max_new_tokens=config.rollout.max_new_tokens,
            total_steps=1,
            columns=columns,
            tokenizer=self.tokenizer,
            runtime=runtime,
            functions=functions,
        )

    def load(self, runtime: Runtime, temperature: float | None, prompts: Iterable[Prompt]) -> Policy:
        """Its log-probabilities are at `temperature`, or at 1 for greedy decoding."""
        temperature = temperature or 1.0
        if self._checkpoint:
            with chdir(self._directory):
                policy = frozen_copy(Policy(rebuild_model(*self._checkpoint), temperature), runtime.dtype)
            self._checkpoint = None
        else:
            model = load_language_model(self._source, runtime.dtype, mapped=runtime.sharded)
            policy = Policy(model, temperature).requires_grad_(False)
        require_embeddings(policy.model, self.tokenizer, (prompt.ids for prompt in prompts), self._source.key)
        max_length = self.prompts.max_length(policy.model.config)
        prepare_model(policy, runtime, max_length, fast_path=self.config.model.fast_path)
        return policy

    def _is_scorer(self) -> bool:
        if self._checkpoint and self._checkpoint[1]["kind"] == "rm":
            return True
        if any("SequenceClassification" in name for name in self._source.config().architectures or ()):
            return True
        is_adapter = self._source.base() is not self._source  # Its config is its base model's.
        return is_adapter and ScoringFormat.recorded_in(load_tokenizer(self._source)) is not None
