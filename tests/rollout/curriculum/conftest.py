import json
from random import Random

import pytest

from rlhf.config.layers import merge, to_layer
from rlhf.config.schema.stages import TrainConfig
from rlhf.config.validation import build
from rlhf.rollout.curriculum.base import GroupResult
from rlhf.rollout.curriculum.chooser import PromptChooser
from rlhf.rollout.prompts import read_prompts
from rlhf.runtime.distributed.processes import Processes
from rlhf.types import UserObjects

PROMPTS_PER_STEP = 12


class Simulation:
    """A real curriculum, and a chance of passing in the model's place."""

    def __init__(self, model, rows, own=None, **settings):
        values = {"model.name": model, "rollout.max_new_tokens": 100}
        values |= {key.replace("__", "."): value for key, value in settings.items()}
        self.config, self.rows = build(TrainConfig, merge(to_layer(TrainConfig, values))), rows
        self.prompts = read_prompts(self.config, UserObjects(rows=rows))
        self.chooser = PromptChooser(self.config, self.prompts, Processes("cpu"), own)
        self.state, self.cursor, self.metrics, self._random = {}, 0, [], Random(0)
        self._waiting = []

    def run(self, steps, chance, group_size=8):
        """`chance` takes a row and its hint. Returns the groups' results."""
        seen = []
        for _ in range(steps):
            while len(self._waiting) <= self.config.rollout.lag:
                choices = self.chooser.choose(self.state, self.cursor, PROMPTS_PER_STEP)
                self._waiting.append(list(enumerate(choices, start=self.cursor)))
                self.cursor += PROMPTS_PER_STEP
            results = []
            for position, one in self._waiting.pop(0):
                rate = chance(self.rows[one.row], one.hint)
                scores = [float(self._random.random() < rate) for _ in range(group_size)]
                texts = ["yes" if score else "no" for score in scores]
                results.append(GroupResult(position, one.row, one.hint, scores, texts, group_size))
            state, metrics = self.chooser.observe(self.state, results)
            self.state = json.loads(json.dumps(state))
            self.metrics.append(metrics)
            seen += results
        return seen


@pytest.fixture
def simulation(tiny_llama):
    return lambda rows, own=None, **settings: Simulation(tiny_llama, rows, own, **settings)
