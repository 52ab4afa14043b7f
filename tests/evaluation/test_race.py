import math
from random import Random

import pytest

from rlhf.evaluation.race import Saving, cost_to_reach, final_score


def line(slope):
    return [(cost, slope * cost) for cost in (0, 10, 20, 30)]


def test_a_score_is_reached_between_evaluations_and_on_the_seeds_mean():
    assert cost_to_reach(0.3, [line(0.01), line(0.03)]) == pytest.approx(15)
    assert cost_to_reach(0.7, [line(0.01), line(0.03)]) is None
    assert cost_to_reach(0, [line(0.01)]) == 0


def test_a_baseline_that_rises_to_its_end_costs_what_its_seeds_do_on_average():
    baseline = [[(0, 0), (total / 2, 0.2), (total, 0.4)] for total in (60, 60, 90)]
    assert cost_to_reach(final_score(baseline), baseline) == pytest.approx(70)


def test_a_seed_that_runs_on_over_a_plateau_adds_nothing():
    short = [(0, 0), (50, 0.2), (100, 0.4)]
    assert cost_to_reach(0.4, [short, short, [*short, (500, 0.4), (1000, 0.4)]]) == pytest.approx(100)


def test_a_lucky_peak_is_evened_out_with_what_follows():
    assert cost_to_reach(0.6, [[(0, 0), (1, 0.6), (2, 0.2), (3, 0.8)]]) == pytest.approx(2.5)


def test_the_baselines_plateau_does_not_count_against_it():
    baseline = [[(0, 0), (10, 0.5), (20, 0.5), (30, 0.5)]]
    assert final_score(baseline) == 0.5
    assert Saving.of(baseline, [line(0.1)]) == Saving(5, 2, None)


def test_there_is_no_interval_if_one_seed_carries_the_arm_there():
    saving = Saving.of([line(0.01)] * 3, [line(0.005), line(0.005), line(0.05)])
    assert (saving.ratio, saving.interval) == (pytest.approx(2), None)


def test_the_interval_holds_the_true_ratio_about_as_often_as_it_says():
    random = Random(0)

    def seeds(slope):
        return [line(slope * math.exp(random.gauss(0, 0.15))) for _ in range(3)]

    intervals = [Saving.of(seeds(0.01), seeds(0.03)).interval for _ in range(200)]
    assert 0.9 <= sum(low <= 3 <= high for low, high in intervals) / 200 <= 0.99
