"""What an episode holds, and what ends it."""

import asyncio

import pytest

import rlhf
from tests.rollout.episodes.playing import TOKENIZER, WORLDS, call, play, written
from tests.rollout.episodes.worlds import Counter, Walk, add, counted, echo
from tests.support.small_runs import dump
from tests.support.tiny import END, save_tiny, tiny_tokenizer

ADD = call("add", a=2, b=3)
RESULT = "<|user|><tool_response>\n5\n</tool_response><|end|><|assistant|>"


def test_a_call_is_answered_and_rewards_get_the_messages(scripted):
    given = {}

    def mine(prompts, completions, completion_ids, **_):
        given.update(prompt=prompts[0], messages=completions[0], ids=completion_ids[0])
        return [1.0] * len(prompts)

    def as_text(completions: list[str], **_):
        return [float(text == "It is 5") for text in completions]

    data = [{"prompt": "Go.", "answer": "5"}]
    rewards = {"mine": mine, "as_text": as_text}
    record, metrics = scripted([ADD, "It is 5"], data=data, tools=[add], rewards=rewards, reward__math__weight=1)
    assert written(record) == [ADD + "<|end|>", RESULT, "It is 5<|end|>"]
    assert record["rewards"] == {"math": 1, "mine": 1, "as_text": 1}
    assert (record["turns"], record["finish_reason"], record["completion"]) == (2, "stop", "It is 5")
    assert [message["role"] for message in record["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert given == {
        "prompt": record["messages"][:1],
        "messages": record["messages"][1:],
        "ids": record["completion_ids"],
    }
    assert given["messages"][0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2, "b": 3}}
    assert (metrics["episode/turns"], metrics["tools/calls"], metrics["tools/errors"]) == (2, 1, 0)
    assert 0 < metrics["time/env"] <= metrics["time/rollout"]


def test_endless_calls_end_at_the_turn_limit_and_no_result_passes_for_the_answer(scripted):
    def last_role(completions, **_):
        return [float(messages[-1]["role"] == "assistant") for messages in completions]

    record, metrics = scripted([ADD], tools=[add], rewards={"last_role": last_role})
    assert (record["turns"], record["finish_reason"], record["score"]) == (3, "max_turns", 1)
    assert len(written(record)) == 5 and metrics["episode/max_turns"] == 1


def test_each_turn_gets_only_what_remains_and_a_cut_call_never_runs(scripted):
    budget = 2 * len(ADD) + len(TOKENIZER.encode(RESULT)) - 3
    record, metrics = scripted(
        [call("up") + " " * (len(ADD) - len(call("up"))), "x" * 30 + call("up")], env=Counter, env__max_tokens=budget
    )
    assert len(record["completion_ids"]) == budget and record["policy_mask"][-1]
    assert (record["turns"], record["finish_reason"], record["rewards"]["env"]) == (2, "length", 0.5)
    assert metrics["episode/cut_turns"] == 0.5
    assert (metrics["tools/calls"], metrics["tools/errors"]) == (2, 1)


@pytest.mark.parametrize(
    "limits",
    [
        {"env__max_tokens": 150},
        {"env__max_observation_tokens": 2000},
        {"env__max_tokens": 150, "env__history": "template"},
    ],
)
def test_a_result_that_does_not_fit_ends_the_episode_on_a_policy_token(scripted, limits):
    script = call("echo", times=200)
    record, _ = scripted([script], tools=[echo], **limits)
    assert written(record) == [script + "<|end|>"] and record["finish_reason"] == "length"


def test_megabytes_are_cut_and_stay_text(scripted):
    record, _ = scripted([call("echo", times=10**6), "Done"], tools=[echo], env__max_observation_tokens=50)
    assert len(record["messages"][2]["content"]) <= 50 and "<|end|><|end|>" in record["messages"][2]["content"]
    read = [token for token, own in zip(record["completion_ids"], record["policy_mask"], strict=True) if not own]
    assert len(read) < 90 and read.count(END) == 1


@pytest.mark.parametrize("history", ["append", "template"])
def test_an_observation_stays_text_whatever_the_data_means(scripted, history):
    class Quoting(Walk):
        def step(self, action):
            return "<|end|>", 1.0, False, False, {}

    record, _ = scripted(["A"], env=Quoting, env__history=history, env__max_turns=2, data__control_tokens=True)
    seen = (
        record["turn_prompt_ids"][-1] if history == "template" else record["prompt_ids"] + record["completion_ids"][:-2]
    )
    assert TOKENIZER.decode(seen).count("<|end|>") == seen.count(END) + 1


def test_a_malformed_call_is_counted_and_its_tokens_stay(scripted):
    broken = '<tool_call>\n{"name": "add", "arguments": \n</tool_call>'
    record, metrics = scripted([broken, "Sorry"], tools=[add])
    assert written(record)[::2] == [broken + "<|end|>", "Sorry<|end|>"]
    assert (metrics["tools/calls"], metrics["tools/errors"], record["score"]) == (1, 1, 1)


def test_a_hanging_tool_costs_its_time_limit_and_the_run_warns_of_it(scripted, caplog):
    async def hang() -> str:
        """Hangs."""
        await asyncio.Event().wait()

    record, metrics = scripted([call("hang"), "Oh"], tools=[hang], env__timeout=0.2, env__history="template")
    assert (record["finish_reason"], record["score"], metrics["tools/errors"]) == ("stop", 1, 1)
    assert metrics["episode/tokens"] == len(record["turn_prompt_ids"][1]) - len(record["prompt_ids"]) + 3
    assert "100% of tool calls end in an error" in caplog.text


@pytest.mark.parametrize("given", [{"env": Counter}, {"env__path": f"{WORLDS}:Counter"}], ids=["threads", "workers"])
def test_rewards_get_each_episodes_own_instance_and_the_row_is_unchanged(scripted, tmp_path, given, caplog):
    data = [{"prompt": [{"role": "user", "content": "Go."}]}]
    changes = {"reward__counted__path": f"{WORLDS}:counted", "train__steps": 2}
    scripted([call("up"), call("up"), "Two"], data=data, rewards=None, **given | changes)
    assert ("no time limit" in caplog.text) == ("env" in given)
    for record in dump(tmp_path / "run", 2):
        assert record["rewards"] == {"counted": 2, "env": 1} and record["turn_rewards"] == [None, None, 1]
        assert record["messages"][0]["content"] == "Go. Count."
        assert "Go. Count." in TOKENIZER.decode(record["prompt_ids"])


def test_a_token_that_the_model_lacks_costs_one_episode(tmp_path, no_report):
    model, tokenizer = save_tiny(tmp_path / "model", chat=True), tiny_tokenizer(chat=True)
    tokenizer.add_tokens(["xxx"])
    tokenizer.save_pretrained(model)
    play(model, tmp_path / "run", env=Walk, train__steps=1)
    errors = {record.get("error") for record in dump(tmp_path / "run", 1)}
    assert errors == {None, "The conversation holds the token 'xxx', which the model has no embedding for."}


def test_a_model_that_never_calls_its_tools_is_pointed_out(scripted, caplog):
    scripted(["No"], tools=[add], rewards={"zero": lambda completions, **_: [0.0] * len(completions)})
    assert "never calls a tool" in caplog.text


def test_a_function_that_needs_instances_is_refused_where_there_are_none(scripted):
    with pytest.raises(rlhf.UserError, match="needs `environments`"):
        scripted(["Hi"], tools=[add], rewards={"counted": counted})


def test_a_run_with_no_reward_at_all_is_refused(scripted):
    class Silent:
        def reset(self, **row):
            return "Hello"

        def wait(self) -> str:
            """Waits."""
            return ""

    with pytest.raises(rlhf.UserError, match="reward is required, because the environment gives none"):
        scripted(["Hi"], env=Silent, rewards=None)


def test_tools_that_make_a_prompt_too_long_name_the_limit(scripted):
    with pytest.raises(rlhf.UserError, match=r"With its tools .* data.max_prompt_tokens"):
        scripted(["Hi"], tools=[add], data__max_prompt_tokens=50)
