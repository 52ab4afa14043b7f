"""Small real runs with an environment, and a sampler that says what a test tells it to."""

import json

import rlhf
from rlhf.sampling.stopping import PartialCompletion
from tests.support.small_runs import settings
from tests.support.tiny import END, tiny_tokenizer

WORLDS = "tests.rollout.episodes.worlds"
TOKENIZER = tiny_tokenizer()
ASSISTANT = TOKENIZER.convert_tokens_to_ids("<|assistant|>")


def episode_settings(model, folder, **changes):
    values = settings(model, folder, **{"env__max_turns": 3, "rollout__max_new_tokens": 5} | changes)
    del values["reward.mine.in_process"]
    return values


def play(model, folder, *, data=None, rewards=None, tools=(), env=None, estimator=None, **changes):
    values = episode_settings(model, folder, **changes)
    values |= {f"reward.{name}.in_process": True for name in rewards or ()}
    return rlhf.train(values, data=data, rewards=rewards, tools=tools, env=env, estimator=estimator)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def written(record):
    """The text of each run of tokens that the policy wrote, and of each run between them."""
    runs = []
    for token, is_written in zip(record["completion_ids"], record["policy_mask"], strict=True):
        if not runs or runs[-1][0] != is_written:
            runs.append((is_written, []))
        runs[-1][1].append(token)
    return [TOKENIZER.decode(ids) for _, ids in runs]


class ScriptedSampler:
    """Writes the script's reply for each turn, and its last one from then on. A random model would call no tool."""

    name = "scripted"
    written_tokens = 0

    def __init__(self, script):
        self.script, self.waiting = script, []

    def load_weights(self):
        pass

    def release(self):
        pass

    def submit(self, request):
        self.waiting.append(request)

    def step(self):
        request = self.waiting.pop(0)
        reply = self.script[min(request.prompt.ids.count(ASSISTANT), len(self.script)) - 1]
        draft = PartialCompletion(request.sampling.stop)
        for token in [*TOKENIZER.encode(reply), END]:
            draft.add(token, -5.0, 1.0)
        return [(request, draft.completion)]
