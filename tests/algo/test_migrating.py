"""The overrides in docs/start/migrating.md against the advantages of verl 0.9.1 and OpenRLHF 0.11.2."""

import re
from pathlib import Path

import pytest
import torch

from rlhf.algo.estimation import run_estimator, whiten
from rlhf.algo.kl import shape
from rlhf.config.load import Request, compose
from rlhf.config.overrides import parse_overrides
from rlhf.config.schema.stages import TrainConfig
from tests.algo.batches import assert_near, batch_of, built_in

PAGE = (Path(__file__).parents[2] / "docs/start/migrating.md").read_text(encoding="utf-8")
ROW = re.compile(r"^\| (verl|OpenRLHF) \| `(\w+)` \| `(.+)` \|$", re.MULTILINE)
OVERRIDES = {(trainer, estimator): words.split() for trainer, estimator, words in ROW.findall(PAGE)}

SCORES = torch.tensor([1.0, 0.0, 0.5, 2.0, 2.5, -1.0])
GROUPS = [0, 0, 0, 1, 1, 1]
MASK = torch.arange(3) < torch.tensor([3, 1, 2, 2, 3, 1])[:, None]
RAMP = torch.arange(18.0).view(6, 3)
OLD, REF, VALUES = -(RAMP % 5) / 2, -(RAMP % 7) / 3, (RAMP % 4) / 5
KL_COEF = 0.1

# Each group's token advantages for that batch, as the published packages computed them with their defaults:
# verl's `apply_kl_penalty` and `core_algos` functions, and OpenRLHF's `compute_advantages_and_returns`.
THEIRS = {
    ("verl", "gae"): [
        [0.098343, -0.0555852, -0.2223408, -1.1330827, -0.6712981, -0.7097802],
        [0.7012284, 0.4446814, 1.2784593, 1.1758404, 1.0603942, -1.9668604],
    ],
    ("verl", "grpo"): [
        [1.0596238, 1.0596238, 1.0596238, -0.9271708, -0.1324529, -0.1324529],
        [0.4304613, 0.4304613, 0.7126844, 0.7126844, 0.7126844, -1.1431458],
    ],
    ("verl", "rloo"): [
        [0.8, 0.8, 0.8, -0.7, -0.1, -0.1],
        [1.2583332, 1.2583332, 2.0833335, 2.0833335, 2.0833335, -3.3416667],
    ],
    ("verl", "reinforce_plus_plus"): [
        [-0.1776991, -0.1776991, -0.1921071, -1.0421813, -0.6963883, -0.566716],
        [0.672375, 0.5571107, 1.1478404, 1.2054725, 1.2486966, -1.9787036],
    ],
    ("verl", "reinforce_plus_plus_baseline"): [
        [0.1455893, 0.1455893, 0.1455893, -0.8340768, -0.4422104, -0.4422104],
        [0.4449316, 0.4449316, 0.9837482, 0.9837482, 0.9837482, -2.5593781],
    ],
    ("OpenRLHF", "gae"): [
        [0.1027159, -0.0580569, -0.2322274, -1.1834664, -0.701148, -0.7413413],
        [0.7324092, 0.4644547, 1.3353074, 1.2281253, 1.1075457, -2.0543189],
    ],
    ("OpenRLHF", "group_norm"): [
        [1.05, 1.05, 1.0333333, -0.95, -0.05, 0.1],
        [0.4735588, 0.3402255, 0.787694, 0.8543607, 0.9043607, -1.1779194],
    ],
    ("OpenRLHF", "rloo"): [
        [0.8, 0.8, 0.7833333, -0.7, -0.05, 0.1],
        [1.2833333, 1.15, 2.0833335, 2.1500001, 2.2, -3.2833333],
    ],
    ("OpenRLHF", "reinforce"): [
        [-0.1856007, -0.1856007, -0.2006494, -1.0885229, -0.7273539, -0.5919156],
        [0.7022728, 0.5818833, 1.1988802, 1.259075, 1.304221, -2.0666888],
    ],
    ("OpenRLHF", "reinforce_baseline"): [
        [0.1296695, 0.1296695, 0.1127561, -0.8851359, -0.4792137, -0.3269929],
        [0.4510246, 0.3157172, 1.0091677, 1.0768214, 1.1275617, -2.6610451],
    ],
}


@pytest.mark.parametrize("row", sorted(THEIRS.keys() | OVERRIDES.keys()), ids=" ".join)
def test_the_documented_overrides_give_their_advantages(row):
    algo = compose(TrainConfig, Request(overrides=(parse_overrides(TrainConfig, OVERRIDES[row]),))).algo
    scores, costs = shape(SCORES, OLD, REF, MASK, KL_COEF, algo.kl.placement)
    batch = batch_of(scores.tolist(), GROUPS, mask=MASK, token_rewards=-costs, values=VALUES)
    advantages = run_estimator(built_in(algo.estimator.name), batch, algo.estimator).advantages
    if algo.whiten:
        advantages = whiten(advantages, MASK, algo.whiten_std_correction)
    assert_near(advantages[MASK].view(2, 6), THEIRS[row], 1e-5)
