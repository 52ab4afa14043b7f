import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

from rlhf.config.schema.rewards import FunctionSource
from rlhf.errors import UserError
from rlhf.rewards.base import RewardResult, Sample
from rlhf.rewards.function import HOPELESS_TIMEOUTS, score_in_parts
from rlhf.workers.failure import Failure
from rlhf.workers.user_code import holding_files
from tests.rewards.helpers import group, in_process, rewards, score, totals

EVALUATE = """
    import os, pathlib, signal, subprocess, sys

    def f(completions):
        print("noise on standard output")
        return [eval(text) for text in completions]
"""


@pytest.fixture
def source(tmp_path):
    def write(code=EVALUATE, **settings):
        (tmp_path / "r.py").write_text(textwrap.dedent(code))
        return {"f": FunctionSource(path=f"{tmp_path}/r.py:f", **settings)}

    return write


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_only_the_rows_that_raise_fail_and_the_traceback_is_shown_once(source, caplog):
    with rewards(source()) as built:
        for step in (1, 2):
            scores = score(built, group(0, ["1", "1/0"]), group(1, ["2", "3"]), group(2, ["2/0", "4"]), step=step)
            built.check_batch(scores)
    assert [one.total for one in scores] == [1, 1, 2, 3, 4, 4]
    assert [one.extras["reward/f/failed"] for one in scores] == [0, 1, 0, 0, 1, 0]
    assert caplog.text.count("Traceback") == 1
    assert "row 1 of group 0 at step 1" in caplog.text and 'r.py", line 6' in caplog.text


def test_a_whole_batch_failing_stops_the_run(source):
    message = r"all 2 .*r\.py:f\) raised ZeroDivisionError"
    with rewards(source(in_process=True)) as built, pytest.raises(UserError, match=message):
        built.check_batch(score(built, group(0, ["1/0", "1/0"])))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("9**9**9**9", "ran past its timeout of 0.5 s"),
        ("os._exit(3)", "exit status 3"),
        pytest.param("os.kill(os.getpid(), signal.SIGKILL)", "Killed", marks=pytest.mark.slow),
        ("sys.exit()", "raised SystemExit"),
    ],
)
def test_a_row_that_hangs_or_kills_its_worker_costs_only_itself(source, caplog, fault, message):
    with rewards(source(timeout=0.5)) as built:
        assert [(one.total, one.failed) for one in score(built, group(0, ["1", fault]))] == [(1, False), (1, True)]
        assert totals(built, group(1, ["2"])) == [2]
    assert message in caplog.text


def test_a_failed_call_is_tried_again_by_group_and_then_by_row():
    calls = []

    def f(completions):
        calls.append("".join(completions))
        return [int(text) for text in completions]

    in_process(f, group(0, "12"), group(1, "3x"), group(2, "y"))
    assert calls == ["123xy", "12", "3x", "y", "3", "x"]


@pytest.mark.parametrize(("works", "calls"), [(None, 8 + HOPELESS_TIMEOUTS), ((0, 0), 8 + 64)])
def test_a_function_that_hangs_on_everything_is_given_up_early(works, calls):
    tried, timeout, one = [], Failure("timeout", ""), group(0, "x")

    def attempt(rows):
        tried.append(rows)
        return [RewardResult(1.0)] if [(row.draw, row.index) for row in rows] == [works] else timeout

    rows = [Sample(1, draw, index, one.episodes[0]) for draw in range(8) for index in range(8)]
    assert sum(outcome.value or 0 for outcome in score_in_parts(attempt, rows, timeout)) == (1 if works else 0)
    assert len(tried) == calls


def test_a_failure_that_smaller_calls_cure_is_still_reported(caplog):
    scores = in_process(lambda completions: [1 / (2 - len(completions))], group(0, "ab"))
    assert [one.total for one in scores] == [1, 1]
    assert "ZeroDivisionError" in caplog.text and "smaller calls" in caplog.text


def test_the_policy_s_escape_sequences_do_not_reach_the_log(caplog):
    def f(completions):
        raise ValueError(completions[0])

    in_process(f, group(0, ["\x1b[2J"]))
    assert "\\x1b[2J" in caplog.text and not any("\x1b" in record.getMessage() for record in caplog.records)


def test_loading_does_not_count_against_the_time_limit(source, tmp_path):
    (tmp_path / "neighbour.py").write_text("import time\ntime.sleep(0.7)\nVALUE = 5")
    code = "from neighbour import VALUE\nasync def f(completions): return [VALUE]"
    with rewards(source(code, timeout=0.5)) as built:
        assert totals(built, group(0, "x")) == [5]


def test_a_worker_scores_while_the_trainer_does_other_work(source, tmp_path):
    with rewards(source()) as built:
        scoring = built.begin(1)
        scoring.add(group(0, [f"pathlib.Path('{tmp_path}/started').write_text('x')"]))
        scoring.close()
        wait_for((tmp_path / "started").exists)
        assert scoring.result()[0][0].total == 1


def test_a_worker_inherits_nothing_of_the_trainer(source, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("RANKING_KEY", "7")
    slow_imports = "len({'torch', 'numpy', 'pydantic', 'rich'} & set(sys.modules))"
    questions = [slow_imports, "'RANK' in os.environ", "int(os.environ['RANKING_KEY'])", "os.getpid()"]
    with open(tmp_path / "lock", "w") as lock:
        os.set_inheritable(lock.fileno(), True)
        with rewards(source()) as built:
            *answers, pid = totals(built, group(0, questions))
            assert lock.name not in [file.path for file in psutil.Process(int(pid)).open_files()]
    assert answers == [0, 0, 7]
    printed = capfd.readouterr()
    assert printed.out == "" and "noise" in printed.err


def test_a_worker_sits_out_the_signals_that_make_the_trainer_save(source):
    before = set(psutil.Process().children())
    with rewards(source()) as built:
        pid = totals(built, group(0, ["os.getpid()"]))
        for child in set(psutil.Process().children()) - before:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
                child.send_signal(number)
        assert totals(built, group(0, ["os.getpid()"])) == pid
        ends_its_child = "(p := subprocess.Popen(['sleep', '60']), p.terminate(), p.wait())[2]"
        assert totals(built, group(0, [ends_its_child])) == [-signal.SIGTERM]


def test_a_hang_up_of_the_trainer_s_group_and_terminal_costs_no_score(source, tmp_path):
    script = f"""
        import os, signal
        from rlhf.config.schema.rewards import FunctionSource
        from tests.rewards.helpers import group, rewards, totals
        signal.signal(signal.SIGHUP, lambda *_: None)
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        with rewards({source()!r}) as built:
            before = totals(built, group(0, ["os.getpid()"]))
            os.close(reader)
            os.killpg(os.getpid(), signal.SIGHUP)
            print(None not in before and totals(built, group(0, ["os.getpid()"])) == before)
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    trainer = subprocess.run(command, env=environment, start_new_session=True, capture_output=True, text=True)
    assert trainer.stdout == "True\n"


def test_leaving_ends_every_process_and_thread_even_in_the_middle_of_a_call(source, tmp_path):
    before = set(psutil.Process().children()), set(threading.enumerate())
    with rewards(source(timeout=600)) as built:
        scoring = built.begin(1)
        scoring.add(group(0, [f"pathlib.Path('{tmp_path}/started').touch() or 9**9**9**9", "1"]))
        scoring.close()
        wait_for((tmp_path / "started").exists)
    assert set(psutil.Process().children()) <= before[0] and set(threading.enumerate()) <= before[1]


def test_a_stuck_worker_and_its_children_die_with_a_killed_trainer(source, tmp_path):
    stuck = f"(subprocess.Popen(['sleep', '60']), pathlib.Path('{tmp_path}/started').touch(), 9**9**9**9)"
    script = f"""
        from rlhf.config.schema.rewards import FunctionSource
        from tests.rewards.helpers import group, rewards, score
        open({str(tmp_path / "runs")!r}, "a").write("x")
        score(rewards({source()!r}), group(0, [{stuck!r}]))
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(script))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, tmp_path / "main.py"], env=environment) as trainer:
        try:
            wait_for((tmp_path / "started").exists)
            descendants = psutil.Process(trainer.pid).children(recursive=True)
        finally:
            trainer.kill()
    assert len(descendants) == 3
    wait_for(lambda: all(map(has_ended, descendants)))
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import not_installed", r"reward\.f\.path: importing .* ModuleNotFoundError.*line 1"),
        pytest.param("def f(:", "SyntaxError", marks=pytest.mark.slow),
        ("def g(completions): ...", r"has no `f`\. It defines: g\."),
        ("import os; os._exit(1)", r"reward\.f ended its worker process \(exit status 1\) while it was loading"),
    ],
)
def test_a_file_that_does_not_load_is_refused_at_the_start(source, code, message):
    before = set(psutil.Process().children())
    with pytest.raises(UserError, match=message):
        rewards(source(code))
    assert set(psutil.Process().children()) <= before


def test_a_closure_runs_in_a_worker():
    trainer = os.getpid()
    with rewards({"f": FunctionSource()}, {"f": lambda completions: [os.getpid() != trainer]}) as built:
        assert totals(built, group(0, "x")) == [1]


@pytest.mark.parametrize("fails_in", ["trainer", "worker"])
def test_a_callable_that_cannot_be_sent_runs_in_process_and_says_so(fails_in, caplog):
    class Unsendable:
        def __call__(self, completions):
            return [os.getpid()]

        def __reduce__(self):
            return int, (threading.Lock() if fails_in == "trainer" else "no number",)

    with rewards({"f": FunctionSource()}, {"f": Unsendable()}) as built:
        assert totals(built, group(0, "x")) == [os.getpid()]
    assert "reward.f runs in the trainer's process" in caplog.text


def test_a_worker_that_starts_again_has_the_file_as_it_was_when_the_run_began(source, tmp_path):
    sources = source()
    with holding_files([tmp_path / "r.py"]), rewards(sources) as built:
        source("def f(completions): return [7] * len(completions)")
        assert totals(built, group(0, ["1", "os._exit(1)", "2"])) == [1, 1, 2]


def test_one_bad_completion_in_a_small_last_batch_does_not_stop_a_source_that_works(source):
    with rewards(source(in_process=True)) as built:
        built.check_batch(score(built, group(0, ["1", "2", "3"])))
        built.check_batch(score(built, group(0, ["1/0"])))
        with pytest.raises(UserError, match="failed on all 3"):
            built.check_batch(score(built, group(0, ["1/0"] * 3)))
