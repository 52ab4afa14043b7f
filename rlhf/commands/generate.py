"""`rlhf generate`: has a model answer the prompts, and writes the answers as data for `sft`, `rm` or `dpo`."""

import hashlib
import logging
import math
import shlex
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

from rlhf.chat.template import PLAIN_TEMPLATE
from rlhf.config.schema.inference import GenerateConfig, Keep
from rlhf.config.validation import to_dict
from rlhf.models.loading.weights import weights_fingerprint
from rlhf.models.placement import freeze
from rlhf.rollout.collector import Collector, sampling_settings
from rlhf.rollout.keeping import kept_lines
from rlhf.rollout.named_model import NamedModel
from rlhf.rollout.player import open_player
from rlhf.runs.code import code_files, code_fingerprint
from rlhf.runs.generation import GenerationFile, open_generation
from rlhf.runs.migrations.pins import set_values
from rlhf.runs.paths import absolute_paths
from rlhf.runtime.allocator import reused_memory
from rlhf.runtime.hub import holding_commits
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.sampling.selection import build_sampler
from rlhf.types import Record

logger = logging.getLogger(__name__)

# For each process, between two writes. More keep the sampler busier, and a kill loses them.
COMPLETIONS_AT_ONCE = {"cuda": 4096, "other": 256}


def generate(config: GenerateConfig) -> None:
    """Every process calls this."""
    runtime = Runtime(config.train)
    with reused_memory(runtime.device), Phases()("rollout"), ExitStack() as stack:
        Generation(config, runtime, stack).run()


class Generation:
    file: GenerationFile  # On the main process only.

    def __init__(self, config: GenerateConfig, runtime: Runtime, stack: ExitStack) -> None:
        """What is quick to check comes first."""
        self.settings, self.runtime, self.on_main = config.generate, runtime, runtime.processes.on_main

        def open_file() -> tuple[Record, dict[str, str]]:
            path = Path(config.generate.output).expanduser().absolute()
            self.file = stack.enter_context(open_generation(path, to_dict(config)))
            return self.file.pinned_values, self.file.commits

        pinned_values, commits = self.on_main(open_file)
        set_values(config, pinned_values)
        stack.enter_context(holding_commits(commits))
        stack.enter_context(absolute_paths(config))
        fingerprints = {key: code_fingerprint(file) for key, file in code_files(config).items()}
        model = NamedModel("model.name", config.model, config.data, config)
        # Held-out rows stay out, so that a model trained on the file can still be measured on them.
        self.prompts = model.prompts.training
        rewards = stack.enter_context(model.rewards(config, self.prompts.columns, runtime))
        player = open_player(config, model.prompts, runtime.processes, stack)
        if config.env.is_set and not model.tokenizer.chat_template:
            logger.info("To train on these episodes, add model.chat_template=%s", shlex.quote(PLAIN_TEMPLATE))
        policy = model.load(runtime, config.rollout.temperature, self.prompts)

        fingerprints |= {"data.train": self.prompts.fingerprint, "model.name": weights_fingerprint(policy.model)}
        fingerprints["model.chat_template"] = hashlib.sha256(str(model.tokenizer.chat_template).encode()).hexdigest()
        self.first_prompt = self.on_main(lambda: self.file.begin(fingerprints | rewards.fingerprints))
        sampler = build_sampler(policy, runtime, config.rollout)
        runtime.announce(sampler.name)
        if runtime.sharded:
            freeze(policy, runtime)
        stack.enter_context(runtime.tf32())
        self.history = config.env.history
        self.collector = Collector(sampler, player, rewards, runtime.processes, config.seed)
        self.sampling = sampling_settings(config.rollout, config.rollout.temperature, policy.model, model.tokenizer)

    def run(self) -> None:
        samples = self.settings.samples or 1
        total = min(len(self.prompts), self.settings.max_prompts or len(self.prompts))
        completions = COMPLETIONS_AT_ONCE["cuda" if self.runtime.device.type == "cuda" else "other"]
        at_once = math.ceil(completions / samples) * self.runtime.processes.count
        if self.first_prompt:
            logger.info("%s has the first %d prompts already.", self.settings.output, self.first_prompt)
        for first in range(self.first_prompt, total, at_once):
            end = min(first + at_once, total)
            self._add_prompts(first, end, samples)
            logger.info("%d of %d prompts.", end, total)
        self.on_main(lambda: _summarise(self.file, self.settings.keep, max(total, self.first_prompt)))

    def _add_prompts(self, first: int, end: int, samples: int) -> None:
        """A prompt's number picks its random numbers, so where a batch begins changes nothing."""
        prompts = [self.prompts[index] for index in range(first, end)]
        rollout = self.collector.sample(prompts, samples, self.sampling, stream="generate", step=0, first_draw=first)
        lines = []
        for group, scores in rollout.await_scores():
            row = self.prompts.row(group.draw)
            lines += kept_lines(group, scores, row, self.settings.keep, self.settings.min_score, self.history)
        self.on_main(lambda: self.file.add(lines, end))


def _summarise(file: GenerationFile, keep: Keep, prompts: int) -> None:
    side = "chosen_" if keep == "pairs" else ""
    lines, cut, groups, scores = 0, 0, set(), []
    for line in file.lines():
        lines += 1
        cut += line.get(f"{side}finish_reason") == "length"
        groups.add(line.get("group"))
        if isinstance(score := line.get(f"{side}score"), float):
            scores.append(score)

    mean = f", with a mean {side.replace('_', ' ')}score of {fmean(scores):.3f}" if scores else ""
    logger.info("%s has %d lines for %d prompts%s.", file.path, lines, prompts, mean)
    if len(groups) < prompts:
        reasons = "were unscored or below generate.min_score" + (", or all scored alike" if keep == "pairs" else "")
        level = logging.INFO if lines else logging.WARNING
        logger.log(level, "%d prompts have no line, because their completions %s.", prompts - len(groups), reasons)
    if cut:
        logger.info("%d of the %d kept completions were cut at rollout.max_new_tokens.", cut, lines)
