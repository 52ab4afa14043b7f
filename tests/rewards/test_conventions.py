import asyncio
import functools
import types
from collections.abc import Callable

import numpy
import pytest

from rlhf.config.schema.rewards import FunctionSource
from rlhf.errors import UserError
from tests.rewards.helpers import STOP, completion, group, in_process, rewards, score

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}]


def received(*groups, **settings):
    seen = {}
    in_process(lambda **arguments: seen.update(arguments) or [0] * len(arguments["prompts"]), *groups, **settings)
    return seen


def test_a_trl_function_gets_lists_and_the_configured_keywords():
    seen = received(group(0, "ab", answer="1"), group(1, "c", raw="R", answer="2", level=3), kwargs={"scale": 2})
    assert seen == {
        "prompts": ["Q", "Q", "R"],
        "completions": ["a", "b", "c"],
        "completion_ids": [[97, STOP], [98, STOP], [99, STOP]],
        "answer": ["1", "1", "2"],
        "level": [None, None, 3],
        "scale": 2,
    }


@pytest.mark.parametrize(
    ("raw", "form", "prompt", "text"),
    [
        (CHAT, "auto", CHAT, [{"role": "assistant", "content": "a"}]),
        (CHAT, "text", "Be brief.\n\nQ", "a"),
        ("Q", "messages", CHAT[1:], [{"role": "assistant", "content": "a"}]),
    ],
)
def test_completions_take_the_form_of_the_prompts_unless_forced(raw, form, prompt, text):
    seen = received(group(0, "a", raw=raw), input=form)
    assert (seen["prompts"], seen["completions"]) == ([prompt], [text])


def test_trl_s_other_keywords_reach_a_function_that_names_them():
    def by_parameter(completions, trainer_state, log_metric, log_extra):
        log_metric("mean", 1)
        log_metric("mean", 2)
        log_extra("size", [len(text) for text in completions])
        log_extra("note", completions)
        return [trainer_state.global_step, trainer_state.max_steps]

    def by_key(completions, **kwargs):
        return [kwargs["trainer_state"].global_step for _ in completions]

    scores = in_process(by_parameter, group(0, ["a", "bb"]), step=3)
    assert [one.total for one in scores] == [2, 50]
    assert scores[1].extras == {"reward/f/mean": 1.5, "reward/f/size": 2, "reward/f/failed": 0}
    assert in_process(functools.partial(by_key), group(0, "a"), step=3)[0].total == 2


def test_a_function_cannot_change_what_is_trained_on():
    def meddle(prompts, completion_ids):
        prompts[0][0]["content"] = "changed"
        completion_ids[0].clear()
        return [0]

    one = group(0, "a", raw=[{"role": "user", "content": "Q"}])
    in_process(meddle, one)
    assert (one.prompt.raw[0]["content"], one.episodes[0].ids) == ("Q", [97, STOP])


def test_an_async_function_keeps_one_loop_and_works_inside_a_running_one():
    loops = set()

    async def slow(completions):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return [1 / int(text) if text != "exit" else exit() for text in completions]

    async def notebook():
        return in_process(slow, group(0, ["2", "0", "exit"]))

    assert [(one.total, one.failed) for one in asyncio.run(notebook())] == [(0.5, False), (0.5, True), (0.5, True)]
    assert len(loops) == 1


VERL_ROW = {"data_source": "gsm8k", "reward_model": {"ground_truth": "7"}, "extra_info": {"bonus": 0.5}}


def test_a_verl_function_returns_a_number_or_a_dictionary():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):
        assert data_source == "gsm8k"
        if solution_str != ground_truth:
            return -1
        return {"score": scale + extra_info["bonus"], "acc": True, "pred": solution_str}

    scores = in_process(compute_score, group(0, "78", **VERL_ROW), kwargs={"scale": 2})
    assert [one.total for one in scores] == [2.5, -1]
    assert scores[0].extras == {"reward/f/acc": 1, "reward/f/failed": 0}


def test_a_verl_function_may_be_batched_or_async_and_run_on_plain_data():
    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": text == truth} for text, truth in zip(solution_strs, ground_truths, strict=True)]

    async def single(solution_str, ground_truth):
        return solution_str == ground_truth

    for function in (batched, single):
        assert [one.total for one in in_process(function, group(0, "78", answer="8"))] == [0, 1]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda value: numpy.array([value]),
        lambda value: {"rewards": numpy.array([value]), "scores": [0], "extra_logs": {}},
        lambda value: {"rewards": value},
    ],
)
def test_an_openrlhf_function_gets_the_whole_sequence(wrap):
    seen = []

    def reward_func(queries, prompts, labels, **kwargs):
        seen.append((queries, prompts, labels))
        return wrap(len(seen))

    tokenizer = types.SimpleNamespace(decode=lambda ids, skip_special_tokens=False: "" if skip_special_tokens else "$")
    one = group(0, ["<think>a", completion("<think>b", "length")], opening="<think>", answer="7")
    assert [row.total for row in in_process(reward_func, one, tokenizer=tokenizer)] == [1, 2]
    prompt = "<user>Q<assistant><think>"
    assert seen == [([prompt + "a$"], [prompt], ["7"]), ([prompt + "b"], [prompt], ["7"])]


def test_openrlhf_s_extra_logs_become_metrics():
    def reward_func(queries, prompts, labels):
        return {"rewards": [1], "extra_logs": {"listed": numpy.array([2.0]), "single": 3}}

    [one] = in_process(reward_func, group(0, "a"))
    assert one.extras == {"reward/f/listed": 2, "reward/f/single": 3, "reward/f/failed": 0}


@pytest.mark.parametrize(
    "returned", [(1, 0), [True, False], numpy.array([1, 0]), numpy.array([[1.0], [0.0]]), [numpy.float32(1), 0]]
)
def test_any_sequence_of_numbers_will_do(returned):
    assert [one.total for one in in_process(lambda completions: returned, group(0, "ab"))] == [1, 0]


@pytest.mark.parametrize(
    ("value", "shown"),
    [(float("nan"), "nan"), (float("inf"), "inf"), (1e300, "1e+300"), ("1", "'1'"), ([1, 2, 3], "3 per-token")],
)
def test_a_bad_value_is_reported_with_the_function_and_the_row(value, shown, caplog):
    def units(completions):
        return [1, value]

    assert [one.failed for one in in_process(units, group(4, "ab"), step=3)] == [False, True]
    assert "row 1 of group 4 at step 3 (prompt 'Q', completion 'b'), reward.f (units) returned " + shown in caplog.text


@pytest.mark.parametrize(("returned", "shown"), [([1], "a list of length 1"), (None, "None"), (0.5, "0.5")])
def test_a_result_of_the_wrong_length_stops_the_run(returned, shown):
    def units(completions):
        return returned

    with rewards({"f": FunctionSource(in_process=True)}, {"f": units}) as built:
        scores = score(built, group(0, "ab"))
        with pytest.raises(UserError, match=rf"row 1 of group 0 .*\(units\) returned {shown} for 2 completions"):
            built.check_batch(scores)


@pytest.mark.parametrize(
    ("function", "kwargs", "message"),
    [
        (lambda completions, solution: [], {}, r"needs `solution`.*reward\.f\.kwargs\.solution.*topic"),
        (lambda completions: [], {"scale": 2}, r"reward\.f\.kwargs\.scale: the function takes only completions"),
        (3, {}, r"reward\.f must be a function"),
        (None, {}, r"reward\.f\.path is required"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_before_training(function, kwargs, message):
    with pytest.raises(UserError, match=message):
        rewards({"f": FunctionSource(in_process=True, kwargs=kwargs)}, {"f": function}, ["topic"])


def make_scaled(scale, language="en"):
    return lambda completions, **columns: [scale * len(text) for text in completions]


def make_from_any_keywords(**settings) -> Callable:
    return make_scaled(**settings)


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    async def __call__(self, solution_str):
        return self.scale * len(solution_str)


@pytest.mark.parametrize("factory", [make_scaled, make_from_any_keywords, Scaled, functools.partial(make_scaled)])
def test_a_factory_gets_the_keywords_and_its_result_is_the_reward(factory):
    scores = in_process(factory, group(0, ["a", "bb"], language="fr"), kwargs={"scale": 3})
    assert [one.total for one in scores] == [3, 6]


@pytest.mark.parametrize(
    ("factory", "kwargs", "message"),
    [
        (make_scaled, {}, r"needs `scale`.*reward\.f\.kwargs\.scale"),
        (Scaled, {}, r"needs `scale`.*reward\.f\.kwargs\.scale"),
        (make_scaled, {"scale": 1, "size": 2}, r"kwargs\.size: the function takes only scale, language"),
        (lambda size: 1 / size, {"size": 0}, "called as a factory, and it raised ZeroDivisionError"),
        (lambda size: [len], {"size": 0}, "called as a factory, but it returned .* and no function"),
    ],
)
def test_a_factory_that_makes_no_reward_is_refused(factory, kwargs, message):
    with pytest.raises(UserError, match=message):
        in_process(factory, group(0, "a"), kwargs=kwargs)


@pytest.mark.parametrize(
    ("annotation", "gets_messages"),
    [
        (list[list[dict[str, str]]], True),
        ("List[Dict[str, str]]", True),
        ("list[Conversation]", True),
        (list[str], False),
        (list[str] | list[list[dict]], False),
        (list[list[dict[str, str]] | str], False),
        (list, False),
    ],
)
def test_an_annotation_that_asks_for_messages_gets_them(annotation, gets_messages):
    def f(prompts, completions: annotation):
        return [isinstance(prompts[0], list) + isinstance(completions[0], list)]

    assert in_process(f, group(0, "a"))[0].total == 2 * gets_messages
    assert in_process(f, group(0, "a"), input="text")[0].total == 0


@pytest.mark.parametrize(
    ("function", "raw", "way_out"),
    [
        (lambda completions: [len(one[0]["content"]) for one in completions], "Q", "messages"),
        (lambda completions: [len(one[-1].get("content")) for one in completions], "Q", "messages"),
        (lambda completions: [len(one.split()) for one in completions], CHAT, "text"),
    ],
)
def test_a_function_that_dies_on_the_form_of_its_input_is_told_the_way_out(function, raw, way_out):
    with (
        rewards({"f": FunctionSource(in_process=True)}, {"f": function}) as built,
        pytest.raises(UserError, match=rf"set reward\.f\.input={way_out}\.$"),
    ):
        built.check_batch(score(built, group(0, "a", raw=raw)))
    assert in_process(function, group(0, "a", raw=raw), input=way_out)[0].total == 1


def test_the_answer_stands_in_for_a_missing_solution_column():
    def f(completions, solution):
        return [text == expected for text, expected in zip(completions, solution, strict=True)]

    assert [one.total for one in in_process(f, group(0, "78", answer=7))] == [1, 0]
    assert [one.total for one in in_process(f, group(0, "78", answer=7, solution="8"))] == [0, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda predict_str, ground_truth, use_boxed=True: predict_str == ground_truth,
        lambda model_output, ground_truth: (model_output == ground_truth, True, model_output),
        lambda completion, test_cases: (float(completion == test_cases), [{"passed": 1}]),
    ],
)
def test_verl_s_own_scorers_have_other_names_and_return_details(function):
    assert [one.total for one in in_process(function, group(0, "78", **VERL_ROW))] == [1, 0]


def test_a_ground_truth_annotated_as_text_is_text():
    def f(solution_str: str, ground_truth: str):
        return solution_str == ground_truth

    assert [one.total for one in in_process(f, group(0, "78", answer=7))] == [1, 0]


def test_trl_s_own_functions_run_unchanged():
    pytest.importorskip("trl")
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    for raw in (CHAT, "Q"):
        thoughts = group(0, ["<think>a</think>b", "b"], raw=raw)
        assert [one.total for one in in_process(think_format_reward, thoughts)] == [1, 0]
    limits = {"max_completion_len": 20, "soft_punish_cache": 5}
    texts = group(0, ["x" * length for length in range(20)])
    theirs = [one.total for one in in_process(get_soft_overlong_punishment, texts, kwargs=limits)]
    zeros = {"f": lambda completions: [0] * 20}
    with rewards({"f": FunctionSource(in_process=True)}, zeros, overlong_fraction=0.25) as built:
        assert [one.total for one in score(built, texts)] == pytest.approx(theirs)
