import pytest

from rlhf.config.schema.rewards import ExactSource, FormatSource, LengthSource
from tests.rewards.helpers import group, rewards, totals


@pytest.mark.parametrize(("ignore_case", "lower"), [(False, 0), (True, 1)])
def test_exact_match_reads_what_follows_the_reasoning(ignore_case, lower):
    texts = [" Paris\n", "<think>Rome?</think><answer>Paris</answer>", "paris", "Paris or Rome", "<think>Paris"]
    with rewards({"exact": ExactSource(ignore_case=ignore_case)}, columns=["answer"]) as built:
        assert totals(built, group(0, texts, answer="Paris")) == [1, 1, lower, 0, 0]
        assert totals(built, group(0, ["7", "007"], answer="007"), group(1, "x", answer=None)) == [0, 1, None]


def test_the_default_format_is_one_think_block_and_one_answer():
    good = "<think>a\nb</think>\n<answer>1</answer>\n"
    bad = ["<answer>1</answer>", good + "more", good + good, "<think>a<answer>1</answer>", "<think>" * 5000]
    with rewards({"format": FormatSource()}) as built:
        assert totals(built, group(0, [good, *bad])) == [1, 0, 0, 0, 0, 0]
        assert totals(built, group(0, [good], raw=[{"role": "user", "content": "Q"}], opening="<think>")) == [1]


def test_a_pattern_is_searched_for_under_a_time_limit():
    with rewards({"format": FormatSource(pattern=r"(a+)+b", timeout=0.5)}) as built:
        assert totals(built, group(0, ["x ab x", "x"])) == [1, 0]
        assert totals(built, group(0, ["a" * 100])) == [None]


@pytest.mark.parametrize(("target", "expected"), [(0, [-0.1, -0.5]), (10, [-0.4, 0])])
def test_length_is_the_distance_from_the_target_as_a_share_of_the_limit(target, expected):
    with rewards({"length": LengthSource(target=target)}, max_new_tokens=20) as built:
        assert totals(built, group(0, ["x", "x" * 9])) == expected
