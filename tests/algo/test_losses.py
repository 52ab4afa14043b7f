import math

import pytest
import torch

from rlhf.algo.correction import correct
from rlhf.algo.distillation import generalized_jsd, teacher_advantages
from rlhf.algo.losses import aggregation_weights, kl_loss, value_loss
from rlhf.config.schema.algo import CorrectionConfig, LossConfig
from tests.algo.batches import assert_near, policy_loss

RATIOS = ["token", "sequence_mean", "sequence_sum"]
KL_ESTIMATORS = ["k3", "k2", "k3_weighted"]
OTHER_LOSSES = ["cispo", "sapo", "dppo"]
ZERO = torch.zeros(1)


def gradient(loss, of):
    return torch.autograd.grad(loss.sum(), of)[0]


def textbook_loss(ratio, advantage, settings):
    objective = torch.min(ratio * advantage, ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantage)
    if settings.dual_clip:
        objective = torch.where(advantage < 0, objective.maximum(settings.dual_clip * advantage), objective)
    return -objective


@pytest.mark.parametrize("kind", RATIOS)
@pytest.mark.parametrize(
    ("ratio", "advantage", "dual_clip", "expected", "clipped"),
    [
        (1.0, 2, None, -2.0, False),
        (1.27, 2, None, -2.54, False),
        (1.29, 2, None, -2.56, True),
        (0.5, 2, None, -1.0, False),
        (0.81, -2, None, 1.62, False),
        (0.79, -2, None, 1.6, True),
        (5.0, -2, None, 10.0, False),
        (2.99, -2, 3.0, 5.98, False),
        (3.01, -2, 3.0, 6.0, True),
        (0.79, -2, 3.0, 1.6, True),
        (3.01, 2, 3.0, -2.56, True),
        (0.5, 0, 3.0, 0.0, False),
    ],
)
def test_policy_loss_on_both_sides_of_each_bound(kind, ratio, advantage, dual_clip, expected, clipped):
    logprobs = torch.tensor([math.log(ratio)], requires_grad=True)
    settings = LossConfig(ratio=kind, clip_high=0.28, dual_clip=dual_clip)
    loss, flags = policy_loss(logprobs, ZERO, ZERO + advantage, settings, ZERO.long())
    assert_near(loss, [expected], 1e-5)
    assert_near(gradient(loss, logprobs), [0 if clipped else expected], 1e-5)
    assert flags.tolist() == [clipped]


@pytest.mark.parametrize("kind", RATIOS)
@pytest.mark.parametrize("dual_clip", [None, 1.3])
def test_policy_loss_agrees_with_a_loop_over_completions(kind, dual_clip):
    torch.manual_seed(0)
    sequences = torch.randint(30, (150,)).unique(return_inverse=True)[1]
    count = int(sequences.max()) + 1
    old, advantages = -torch.rand(150), torch.randn(count)
    logprobs = (old + torch.randn(150) / 2).requires_grad_()
    settings = LossConfig(ratio=kind, clip_high=0.28, dual_clip=dual_clip)
    reduce = {"token": torch.clone, "sequence_mean": torch.mean, "sequence_sum": torch.sum}[kind]
    expected = sum(
        textbook_loss(reduce((logprobs - old)[sequences == row]).exp(), advantages[row], settings).mean()
        for row in range(count)
    )

    losses, clipped = policy_loss(logprobs, old, advantages[sequences], settings, sequences)
    loss = (losses / sequences.bincount()[sequences]).sum()
    assert clipped.any() and not clipped.all()
    assert_near(loss, expected.detach())
    assert_near(gradient(loss, logprobs), gradient(expected, logprobs), 1e-5)


def test_under_a_sequence_ratio_each_token_keeps_its_own_advantage():
    logprobs, advantages = torch.zeros(3, requires_grad=True), torch.tensor([1.0, -2.0, 0.0])
    settings = LossConfig(ratio="sequence_mean")
    loss, _ = policy_loss(logprobs, torch.zeros(3), advantages, settings, torch.zeros(3).long())
    assert gradient(loss, logprobs).equal(-advantages)


@pytest.mark.parametrize(
    ("settings", "old", "current", "advantage", "expected", "slope", "clipped"),
    [
        (LossConfig("cispo"), 0.1, 0.6, 1, 2.5541, -5, True),
        (LossConfig("cispo"), 0.6, 0.06, -1, -0.2813, 0.1, False),
        (LossConfig("sapo"), 0.2, 0.3, 1, -2.4898, -1.4100, False),
        (LossConfig("sapo"), 0.2, 0.3, -1, 2.3936, 1.4012, False),
        (LossConfig("sapo"), 0.2, 0.2, -1, 1.9048, 1, False),
        (LossConfig("dppo", dppo_delta=0.2), 0.01, 0.03, 1, -3, -3, False),
        (LossConfig("dppo", dppo_delta=0.2), 0.6, 0.85, 1, 0, 0, True),
        (LossConfig("dppo", dppo_delta=0.2), 0.6, 0.85, -1, 1.4167, 1.4167, False),
        (LossConfig("dppo", dppo_delta=0.2), 0.85, 0.6, -1, 0, 0, True),
        (LossConfig("dppo", dppo_divergence="kl", dppo_delta=0.1832), 0.6, 0.85, 1, 0, 0, True),
        (LossConfig("dppo", dppo_divergence="kl", dppo_delta=0.1834), 0.6, 0.85, 1, -1.4167, -1.4167, False),
        (LossConfig("dppo", dppo_divergence="kl", dppo_delta=0.2), 1.0, 0.5, -1, 0, 0, True),
    ],
)
def test_worked_values_of_the_other_losses(settings, old, current, advantage, expected, slope, clipped):
    logprobs = torch.tensor([math.log(current)], requires_grad=True)
    loss, flags = policy_loss(logprobs, ZERO + math.log(old), ZERO + advantage, settings, ZERO.long())
    assert_near(loss, [expected])
    assert_near(gradient(loss, logprobs), [slope])
    assert flags.tolist() == [clipped]


def test_the_decoupled_loss_keeps_a_gradient_that_the_clip_against_the_sampler_loses():
    sampler, old, current = torch.tensor([[0.2], [0.3], [0.33]]).log()
    current.requires_grad_()
    weight = correct(old[None], sampler[None], torch.tensor([[True]]), CorrectionConfig("truncate")).weights[0]
    decoupled = weight * policy_loss(current, old, ZERO + 1, LossConfig(), ZERO.long())[0]
    plain, _ = policy_loss(current, sampler, ZERO + 1, LossConfig(), ZERO.long())
    assert_near(torch.cat([decoupled, gradient(decoupled, current)]), [-1.65, -1.65])
    assert_near(torch.cat([plain, gradient(plain, current)]), [-1.2, 0])


def test_worked_values_of_distillation():
    student, teacher = torch.tensor([[[0.5, 0.5]], [[0.8, 0.2]]]).log()
    assert_near(teacher_advantages(teacher, student, torch.tensor([[True, True]])), [[0.4700, -0.9163]])
    assert_near(torch.cat([generalized_jsd(student, teacher, beta) for beta in (0, 0.5, 1)]), [0.1927, 0.0507, 0.2231])


def test_the_teachers_advantages_descend_the_reverse_kl_in_expectation():
    torch.manual_seed(0)
    logits, teacher = torch.randn(1, 6, requires_grad=True), torch.randn(1, 6).log_softmax(1)
    old = logits.detach().log_softmax(1)
    expected_loss = -old.exp() * teacher_advantages(teacher, old, old.isfinite()) * logits.log_softmax(1)
    assert_near(gradient(expected_loss, logits), gradient(generalized_jsd(logits.log_softmax(1), teacher, 1), logits))


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_a_token_that_both_models_rule_out_adds_nothing(beta):
    logits = torch.tensor([[0.0, 0.0, -math.inf]], requires_grad=True)
    student, teacher = logits.log_softmax(1), torch.tensor([[0.8, 0.2, 0]]).log()
    divergence = generalized_jsd(student, teacher, beta)
    assert_near(divergence, generalized_jsd(student[:, :2], teacher[:, :2], beta).detach())
    assert gradient(divergence, logits).isfinite().all()


@pytest.mark.parametrize("gap", [199.0, -199.0])
def test_an_enormous_log_ratio_gives_a_finite_loss_and_gradient(gap):
    logprobs, other = torch.full((2,), -200.0, requires_grad=True), torch.full((2,), -200.0 - gap)
    advantages, sequences = torch.tensor([1.0, -1.0]), torch.zeros(2).long()
    losses = [
        *(policy_loss(logprobs, other, advantages, LossConfig(ratio=kind), sequences)[0] for kind in RATIOS),
        *(
            policy_loss(logprobs, other, advantages, LossConfig(name, dppo_delta=0.2), sequences)[0]
            for name in OTHER_LOSSES
        ),
        *(kl_loss(logprobs, other, other, estimator) for estimator in KL_ESTIMATORS),
        *(kl_loss(logprobs, other + 2 * gap, other, estimator) for estimator in KL_ESTIMATORS),
    ]
    for loss in losses:
        assert loss.isfinite().all() and gradient(loss, logprobs).isfinite().all()


@pytest.mark.parametrize(
    ("estimator", "expected"), [("k3", math.e - 2), ("k2", 0.5), ("k3_weighted", (math.e - 2) * math.exp(0.5))]
)
def test_kl_loss_values(estimator, expected):
    logprobs = torch.tensor([-2.0, -1.0], requires_grad=True)
    loss = kl_loss(logprobs, torch.tensor([-1.0, -1.0]), torch.tensor([-2.5, -1.0]), estimator)
    assert_near(loss, [expected, 0], 1e-6)
    assert gradient(loss, logprobs)[1] == 0


@pytest.mark.parametrize(("estimator", "reverse"), [("k2", True), ("k3_weighted", True), ("k3", False)])
def test_which_kl_each_loss_descends_in_expectation(estimator, reverse):
    torch.manual_seed(0)
    logits, ref = torch.randn(6, requires_grad=True), torch.randn(6).log_softmax(0)
    policy = logits.log_softmax(0)
    expected_loss = policy.detach().exp() * kl_loss(policy, ref, policy.detach(), estimator)
    fresh = logits.log_softmax(0)
    exact = fresh.exp() * (fresh - ref) if reverse else ref.exp() * (ref - fresh)
    assert_near(gradient(expected_loss, logits), gradient(exact, logits), 1e-6)


def test_k1_is_refused_as_a_loss():
    with pytest.raises(ValueError, match="not 'k1'"):
        kl_loss(ZERO, ZERO, ZERO, "k1")


@pytest.mark.parametrize(
    ("value", "target", "clip", "error", "slope"),
    [
        (0.5, 1.5, 0.2, 1.0, -1.0),
        (0.69, 1.5, 0.2, 0.81, -0.81),
        (0.71, 1.5, 0.2, 0.8, 0),
        (0.31, -0.5, 0.2, 0.81, 0.81),
        (0.29, -0.5, 0.2, 0.8, 0),
        (1.0, -0.5, 0.2, 1.5, 1.5),
        (0.0, 1.5, 0.2, 1.5, -1.5),
        (1.0, 1.5, None, 0.5, -0.5),
    ],
)
def test_value_loss_on_both_sides_of_each_bound(value, target, clip, error, slope):
    values = torch.tensor([value], requires_grad=True)
    loss = value_loss(values, ZERO + 0.5, ZERO + target, clip)
    assert_near(loss, [error**2 / 2], 1e-6)
    assert_near(gradient(loss, values), [slope], 1e-6)


@pytest.mark.parametrize(("aggregation", "expected"), [("token_mean", 4), ("sequence_mean", 6), ("constant", 0.8)])
def test_aggregation(aggregation, expected):
    losses = torch.tensor([[1.0, 99, 2, 3], [10, 99, 99, 99], [99, 99, 99, 99]])
    assert_near((aggregation_weights(losses < 99, aggregation, 10) * losses).sum(), expected, 1e-6)
    assert not aggregation_weights(losses < 0, aggregation, 10).any()


@pytest.mark.parametrize("kind", RATIOS)
@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant"])
def test_the_gradient_does_not_depend_on_micro_batches(kind, aggregation):
    torch.manual_seed(0)
    mask = torch.arange(9) <= torch.randint(9, (7, 1))
    old, advantages = -torch.rand(7, 9), torch.randn(7, 9)
    logprobs = (old + torch.randn(7, 9) / 5).requires_grad_()
    weights = aggregation_weights(mask, aggregation, 9)

    def part(rows):
        flat = [tensor[rows][mask[rows]] for tensor in (logprobs, old, advantages)]
        loss, _ = policy_loss(*flat, LossConfig(ratio=kind), mask[rows].nonzero()[:, 0])
        return gradient(loss * weights[rows][mask[rows]], logprobs)

    assert_near(sum(part(rows) for rows in torch.randperm(7).split(3)), part(torch.arange(7)), 1e-6)
