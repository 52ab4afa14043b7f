import torch

from rlhf.training.rl.batch import Batch, Experience
from rlhf.training.rl.replay_buffer import ReplayBuffer


def experience_of(groups, scored):
    values = torch.ones(len(groups), 2)
    batch = Batch([], [], torch.tensor(groups), values.bool(), values, values)
    return Experience(batch, torch.tensor(scored, dtype=torch.bool), values, values)


def dealt(groups, scored, step=1):
    minibatches = ReplayBuffer(experience_of(groups, scored), epochs=2, minibatches=3, step=step)
    return [sorted(groups[row] for row in rows) for rows in minibatches]


def test_each_pass_deals_whole_groups_in_near_equal_minibatches_wherever_their_rows_stand():
    minibatches = dealt(list(range(7)) * 2, [1] * 14)
    assert [len(minibatch) for minibatch in minibatches] == [6, 4, 4] * 2
    assert all(minibatch[::2] == minibatch[1::2] for minibatch in minibatches)
    for one_pass in (minibatches[:3], minibatches[3:]):
        assert sorted(group for minibatch in one_pass for group in minibatch) == sorted(list(range(7)) * 2)
    assert minibatches[:3] != minibatches[3:]
    assert minibatches == dealt(sorted(list(range(7)) * 2), [1] * 14) != dealt(list(range(7)) * 2, [1] * 14, step=2)


def test_a_minibatch_with_nothing_scored_is_not_dealt():
    assert dealt([0, 0, 1, 2], [1, 0, 0, 0]) == [[0], [0]]
