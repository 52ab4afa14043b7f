"""Plays environments by hand, with no model."""

import textwrap
from contextlib import closing

from rlhf.config.schema.env import EnvConfig
from rlhf.config.validation import build
from rlhf.envs.base import Action
from rlhf.envs.pool import EnvironmentPool

QUESTION = [{"role": "user", "content": "Go."}]


def environments(tools=(), env=None, **keys):
    """`tools` are functions or paths, and `keys` those of `env`."""
    paths = [tool for tool in tools if isinstance(tool, str)]
    config = build(EnvConfig, {"tools": paths, **keys})
    config.check()
    return closing(EnvironmentPool(config, [tool for tool in tools if tool not in paths], env))


def call(name, /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return str(path)


def contents(outcome):
    return [message["content"] for message in outcome.messages]


class Player:
    """One episode."""

    def __init__(self, pool, messages=QUESTION, columns=None, seed=0, is_held_out=False):
        self.pool = pool
        self.environment = pool.new(keeps_instance=True, is_held_out=is_held_out)
        self.opening = pool.run(self.environment.reset(messages, columns or {}, seed)).result(60)

    def start(self, *calls, text="", malformed=()):
        return self.pool.run(self.environment.step(Action(text, list(calls), list(malformed))))

    def act(self, *calls, **others):
        return self.start(*calls, **others).result(60)

    def say(self, text):
        return self.act(text=text)

    def ask(self, name, /, **arguments):
        (result,) = contents(self.act(call(name, **arguments)))
        return result

    def close(self):
        return self.pool.run(self.environment.close()).result(60)
