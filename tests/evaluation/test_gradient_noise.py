"""Noise and alignment, on made-up gradients."""

import itertools
import math

import numpy as np
import pytest

from rlhf.evaluation.gradient_noise import Moments, measure


def test_moments_are_the_plain_means_over_pairs_with_each_batch_left_out():
    gradients = np.random.default_rng(0).normal(size=(6, 5))
    moments = Moments.of(gradients)
    subsets = [gradients, *(np.delete(gradients, row, 0) for row in range(6))]
    for index, subset in enumerate(subsets):
        products = [first @ second for first, second in itertools.combinations(subset, 2)]
        assert moments.squared_mean[index] == pytest.approx(np.mean(products))
        assert moments.variance[index] == pytest.approx(subset.var(0, ddof=1).sum())


def test_shared_noise_is_not_taken_for_alignment():
    """The two means are at right angles, and each batch's gradients are nearly the same."""
    noise = np.random.default_rng(0).normal(size=(200, 2000)) / 10
    first, second = np.eye(2000)[:2]
    low, high = measure(first + noise, second + noise, completions=8)["alignment"].interval
    assert -0.1 < low < 0 < high < 0.1


def test_gradients_that_are_all_zero_give_no_figure():
    zeros = np.zeros((8, 3))
    assert {(figure.value, figure.interval) for figure in measure(zeros, zeros, 4).values()} == {(None, None)}


def test_pure_noise_gives_only_a_lower_bound():
    noise = np.random.default_rng(0).normal(size=(16, 500))
    low, high = measure(noise, noise, completions=4)["noise"].interval
    assert low > 100 and high == math.inf
