import csv

import pytest

from rlhf.errors import UserError
from tests.data.loading import prompts
from tests.support.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


@pytest.fixture
def read(tmp_path):
    def read(answers, separator, **keys):
        with open(tmp_path / "a.csv", "w", encoding="utf-8", newline="") as file:
            rows = [["question", "Solution"], *(["1,5 + 1?", answer] for answer in answers)]
            csv.writer(file, delimiter=separator).writerows(rows)
        loaded = list(prompts(tmp_path / "a.csv", TOKENIZER, **keys).train)
        assert all(one.raw == "1,5 + 1?" and one.columns["answer"] == one.columns["solution"] for one in loaded)
        return [one.columns["answer"] for one in loaded]

    return read


@pytest.mark.parametrize("separator", ";,\t")
@pytest.mark.parametrize(
    "rewritten",
    [
        {"0,125": "0.125", "12,5": "12.5", "1.234,5": "1234.5", "1 250": "1250", "7": "7", "Paris": "Paris"},
        {"1,250": "1.250", "2.500": "2500", "-0,5": "-0.5", "01.02.2024": "01.02.2024"},
        {
            "12,5 %": "12.5 %",
            "€ 3,20": "€ 3.20",
            "x = 0,5": "x = 0.5",
            "1,5E-03": "1.5E-03",
            "1\u202f234,5 m": "1234.5 m",
        },
        {"1.234.567": "1234567", "1.250": "1250"},
        {"1\u00a0250": "1250", "1'250.5": "1250.5", "1,250": "1,250", "007": "007"},
    ],
)
def test_the_whole_column_shows_the_decimal_mark(read, caplog, separator, rewritten):
    assert read(rewritten, separator) == list(rewritten.values())
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    "answers",
    [
        ["3.142", "2"],
        ["0.5", "1,000"],
        ["18", "2,125"],
        ["100 200", "1 2 3"],
        ["(1,5)", "1, 5", "a,b"],
        ["-2,1", r"\frac{1}{2}"],
        ["1,2", "1,2,4"],
        ["It is what steps 1,2 are for"],
    ],
)
def test_answers_that_read_well_stay_as_written(read, caplog, answers):
    assert read(answers, ",") == answers
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("answers", "separator"),
    [
        (["1,250", "3"], ";"),
        (["1.250", "3"], ";"),
        (["1,250", "0,125", "0.5"], ";"),
        (["1,2", "1,2,4"], ";"),
        (["1,2", "0.5"], ","),
        (["1,3", "2", "2,4"], ","),
        (["x = -2,1", "3"], ","),
        (["2,3", "1,000", "3.142"], "\t"),
    ],
)
def test_a_column_that_stays_ambiguous_is_refused(read, answers, separator):
    with pytest.raises(UserError, match=rf"has {answers[0]!r}, .*Set data\.decimal_mark"):
        read(answers, separator)
    assert read(answers, separator, decimal_mark="none") == answers


@pytest.mark.parametrize(
    ("mark", "taken"), [("comma", ["1.250", "1250"]), ("point", ["1,250", "1250"]), ("none", ["1,250", "1 250"])]
)
def test_the_key_settles_it(read, caplog, mark, taken):
    assert read(["1,250", "1 250"], ";", decimal_mark=mark) == taken
    assert "WARNING" not in caplog.text
