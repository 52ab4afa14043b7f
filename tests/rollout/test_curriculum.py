"""A curriculum that learns needs nothing but its own class: its state goes through the queue and the checkpoints."""

import pytest

import rlhf
from rlhf.rollout import curriculum
from tests.support.small_runs import dump, train, untimed
from tests.training.test_resume import signal_after

pytestmark = pytest.mark.usefixtures("no_report")


class Counting(curriculum.Curriculum):
    """Stays with one row, and moves on by one for each step that it has observed."""

    def choose(self, cursor, count):
        return [self.prompts[self.state.get("steps", 0)]] * count

    def observe(self, scored):
        self.state["steps"] = self.state.get("steps", 0) + 1


@pytest.mark.parametrize(("lag", "expected"), [(0, "abcd"), (1, "aabc")])
def test_it_chooses_by_what_it_had_observed_and_resumes_so(lag, expected, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(curriculum, "Curriculum", Counting)
    settings = {"data": list("abcde"), "train__steps": 4, "rollout__lag": lag}
    with pytest.raises(rlhf.Interrupted):
        train(tiny_llama, tmp_path, callbacks=[signal_after(2)], **settings)
    train(tiny_llama, tmp_path, **settings)
    assert [{row["prompt"] for row in dump(tmp_path, step)} for step in (1, 2, 3, 4)] == [{one} for one in expected]
    assert [row["policy/staleness"] for row in untimed(tmp_path)] == [0, lag, lag, lag]
