from collections import Counter
from statistics import fmean

import pytest

from rlhf.errors import UserError
from rlhf.rollout.curriculum import memory
from tests.training.marks import slow

RATES = [1.0, 0.5, 0.0, 0.0, 0.0]
ROWS = [{"prompt": f"q{number}", "level": number % 5} for number in range(2000)]
ADAPTIVE = {"curriculum__name": "adaptive"}


def by_level(row, _):
    return RATES[row["level"]]


def mixed_share(results):
    return fmean(len(set(result.scores)) > 1 for result in results)


@pytest.mark.parametrize("group_size", [8, slow(1)])
def test_a_column_finds_the_level_that_teaches_and_follows_the_model(simulation, group_size):
    run = simulation(ROWS, **ADAPTIVE, curriculum__by="Level")
    levels = Counter(ROWS[result.row]["level"] for result in run.run(30, by_level, group_size)[-120:])
    assert levels[1] > 60  # Uniformly it is 24.
    later = run.run(30, lambda row, _: [1, 1, 0.5, 0, 0][row["level"]], group_size)
    assert Counter(ROWS[result.row]["level"] for result in later[-120:])[2] > 60


@pytest.mark.parametrize("lag", [slow(0), 2])
def test_mixed_rows_are_revisited_up_to_the_cap(simulation, lag):
    run = simulation(ROWS, **ADAPTIVE, curriculum__revisits=3, rollout__lag=lag)
    results = run.run(30, by_level)
    assert mixed_share(results[-240:]) > 0.4  # Uniformly it is 0.2.
    assert max(run.state["rows"]["revisits"].values()) == 3
    visits = Counter(Counter(result.row for result in results).values())
    assert visits[4] > 15 and sum(count for times, count in visits.items() if times > 4) <= 1  # One may be drawn anew.
    assert 0.2 < fmean(metrics["curriculum/revisited"] for metrics in run.metrics) < 0.5


def test_on_a_small_set_it_learns_which_rows_to_skip(simulation):
    results = simulation(ROWS[:40], **ADAPTIVE, curriculum__revisits=3).run(30, by_level)
    assert mixed_share(results[-120:]) > 0.65


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_where_rows_are_alike_it_keeps_the_uniform_order(simulation, rate):
    run = simulation(ROWS, **ADAPTIVE, curriculum__revisits=3)
    assert [result.row for result in run.run(10, lambda *_: rate)] == run.prompts.training.indices(0, 120)


def test_a_row_is_drawn_in_proportion_to_its_chance_of_being_kept(simulation):
    run = simulation(ROWS[:10], **ADAPTIVE)
    run.run(3, lambda row, _: row["level"] / 8)
    curriculum = run.chooser._curriculum_at(run.state, "choose", 0)
    chances = [curriculum.chance(row) for row in range(10)]
    assert min(chances) < 0.2 and max(chances) == 1
    drawn = Counter(choice.row for choice in run.chooser.choose(run.state, 0, 4000))
    assert [drawn[row] / 4000 for row in range(10)] == pytest.approx([one / sum(chances) for one in chances], abs=0.015)


def test_the_state_stops_growing(simulation, monkeypatch):
    monkeypatch.setattr(memory, "MOST_REMEMBERED", 20)
    rows = [row | {"solution": "a b\nc\nd"} for row in ROWS]
    run = simulation(rows, **ADAPTIVE, curriculum__by="prompt", curriculum__hint_column="solution")
    run.run(20, by_level)
    sizes = {(part, name): len(table) for part, tables in run.state.items() for name, table in tables.items()}
    assert max(sizes.values()) == sizes["rows", "rows"] == sizes["rows", "pools"] == sizes["hints", "rows"] == 20


def test_a_missing_column_is_named(simulation):
    with pytest.raises(UserError, match=r"curriculum.by: .* no column 'kind'. It has: 'prompt', 'level'"):
        simulation(ROWS[:5], **ADAPTIVE, curriculum__by="kind")
