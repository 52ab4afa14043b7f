from types import SimpleNamespace

from rlhf.runtime.distributed import failures


def test_a_rank_that_reads_late_gets_each_call_s_own_value(monkeypatch):
    values = {}
    store = SimpleNamespace(set=values.__setitem__, get=values.__getitem__)
    for rank in (0, 1):
        watch = failures._Watch()
        watch.channel = SimpleNamespace(rank=rank, store=store)
        monkeypatch.setattr(failures, "_watch", watch)
        assert failures.from_first_rank(lambda: {"call": 1}) == {"call": 1}
        assert failures.from_first_rank(lambda: {"call": 2}) == {"call": 2}
