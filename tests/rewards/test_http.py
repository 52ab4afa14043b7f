import email.utils
import logging
import socket
import threading
import time

import pytest

from rlhf.config.schema.rewards import HttpSource, JudgeSource
from rlhf.errors import UserError
from rlhf.rewards.http import retry_after
from tests.rewards.helpers import group, in_turn, rewards, says, score, totals


def http(server, **settings):
    return rewards({"api": HttpSource(url=server.url, **settings)})


def judge(server, **settings):
    return rewards({"judge": JudgeSource(url=server.url, model="m", **settings)}, columns=["answer"])


def test_a_group_is_sent_as_soon_as_it_is_added(server):
    arrived = threading.Event()
    server.answer = lambda body: arrived.set() or {"rewards": [2, None], "extra_logs": {"size": [5, 6]}}
    with http(server) as built:
        scoring = built.begin(1)
        scoring.add(group(3, ["a", "\ud800"], answer="7"))
        assert arrived.wait(30)
        scores = scoring.result()[3]
    assert [(one.total, one.extras["reward/api/size"]) for one in scores] == [(2, 5), (None, 6)]
    prompt = "<user>Q<assistant>"
    assert server.requests[0].body == {
        "query": [prompt + "a", prompt + "\ud800"],
        "prompts": [prompt, prompt],
        "completions": ["a", "\ud800"],
        "labels": ["7", "7"],
    }
    assert "Authorization" not in server.requests[0].headers


def test_requests_run_side_by_side_up_to_the_limit(server):
    together, active, most = threading.Barrier(3, timeout=30), [], []

    def answer(body):
        active.append(body)
        together.wait()
        most.append(len(active))
        active.remove(body)
        return says(body["messages"][0]["content"][-1])

    server.answer = answer
    with judge(server, concurrency=3, template="{prompt}{completion}") as built:
        assert totals(built, group(0, "123"), group(1, "456")) == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    assert max(most) == 3


def test_a_retry_waits_as_long_as_the_server_asks(server):
    server.answer = in_turn((429, {"Retry-After": "0.3"}, {}), (503, {}, {}), None, [1])
    with http(server, retries=4) as built:
        assert totals(built, group(0, "a")) == [1]
    assert server.requests[1].time - server.requests[0].time >= 0.3


def test_retry_after_may_be_a_date():
    assert retry_after(email.utils.formatdate(time.time() + 1000, usegmt=True)) == pytest.approx(1000, abs=60)
    assert [retry_after(header) for header in ("", "soon", "nan", "7")] == [0, 0, 0, 7]


@pytest.mark.parametrize(
    ("reply", "requests", "message"),
    [
        ((500, {}, "busy"), 3, "HTTP 500"),
        ((404, {}, "no such page"), 1, "no such page"),
        ((429, {"Retry-After": "86400"}, {}), 1, "HTTP 429"),
        ((307, {"Location": "/elsewhere"}, {}), 1, "HTTP 307"),
        (b"<html>", 3, "not JSON"),
        ({"rewards": [1]}, 1, "a list of length 1 for 2"),
    ],
)
def test_retries_are_bounded_and_only_for_what_may_pass(server, reply, requests, message):
    server.answer = lambda body: reply if {"a", "b"} & set(body["completions"]) else [1]
    with http(server, retries=2) as built, pytest.raises(UserError, match=message):
        built.check_batch(score(built, group(0, "ab")))
    assert sum(request.body["completions"] == ["a", "b"] for request in server.requests) == requests


@pytest.mark.parametrize("outage", [(429, {}, "slow down"), (503, {}, ""), (500, {}, ""), (502, {}, b"<html>"), None])
def test_an_outage_that_outlasts_the_retries_costs_no_score(server, outage, caplog):
    server.answer = lambda body: outage if len(server.requests) <= 12 else [len(body["completions"][0])]
    with http(server, retries=1, concurrency=2) as built:
        assert totals(built, group(0, ["a"]), group(1, ["bb"]), group(2, ["ccc"])) == [1, 2, 3]
    assert "Waiting up to 600 s" in caplog.text


def test_a_rate_limit_is_not_spent_on_requests_that_score_nothing(server):
    server.answer = in_turn(*[(429, {}, "")] * 10, [5])
    with http(server) as built:
        assert totals(built, group(0, "a")) == [5]
    assert all(request.body["completions"] == ["a"] for request in server.requests)


@pytest.mark.parametrize("outage", [(429, {}, "slow down"), None])
def test_an_outage_past_the_stated_time_stops_the_run_and_no_part_of_the_batch_is_trained_on(server, outage):
    server.answer = lambda body: [1] if body["completions"] == ["a"] else outage
    with http(server, outage_timeout=0.2) as built:
        assert totals(built, group(0, "a")) == [1]
        server.answer = in_turn([1], *[outage] * 10_000)
        with pytest.raises(UserError, match=r"no answer from its server for 0\.2 s.*reward\.api\.outage_timeout"):
            score(built, group(0, "a"), group(1, "b"), group(2, "c"))


@pytest.mark.parametrize("status", [401, 404, 405])
def test_a_trial_request_shows_a_wrong_address_or_key_at_the_start(server, status):
    server.answer_trial = lambda body: (status, {}, "no")
    for source in (http, judge):
        with pytest.raises(UserError, match=f"sent a trial request, and got HTTP {status}"):
            source(server)
    assert len(server.trials) == 2
    assert "reward-loop" not in [thread.name for thread in threading.enumerate()]


def test_a_server_that_is_busy_at_the_start_is_waited_for(server):
    server.answer_trial = in_turn(*[(503, {}, "loading")] * 10, [1])
    with http(server):
        assert len(server.trials) == 11


def test_a_server_that_knows_only_its_own_prompts_passes_the_trial(server, caplog):
    server.answer_trial = lambda body: (500, {}, "KeyError")
    server.answer = lambda body: [1]
    with http(server) as built:
        assert totals(built, group(0, "a")) == [1]
    assert "made-up prompt" in caplog.text


def test_a_request_that_hangs_costs_only_its_own_rows(server, caplog):
    server.answer = lambda body: [1] if body["completions"] == ["a"] else server.released.wait() and None
    with http(server, timeout=0.5, retries=0) as built:
        assert totals(built, group(0, "a"), group(1, "b")) == [1, None]
    assert "timeout of 0.5 s" in caplog.text


def test_leaving_abandons_requests_in_flight(server):
    arrived = threading.Event()
    server.answer = lambda body: arrived.set() or (server.released.wait() and None)
    with http(server, timeout=600) as built:
        built.begin(1).add(group(0, "a"))
        assert arrived.wait(30)
    assert "reward-loop" not in [thread.name for thread in threading.enumerate()]


def test_a_server_that_is_not_there_is_found_at_the_start(quick_and_direct):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        source = HttpSource(url=f"http://127.0.0.1:{not_listening.getsockname()[1]}", retries=1, timeout=2)
        with pytest.raises(UserError, match=r"trial request, and could not reach reward\.api\.url"):
            rewards({"api": source})


def test_the_key_is_sent_and_never_shown(server, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("JUDGE_KEY", "sk-very/secret\n")
    server.answer = lambda body: (401, {}, rb"Bad key sk-very/secret, or in JSON sk-very\/secret")
    with judge(server, api_key_env="JUDGE_KEY") as built, pytest.raises(UserError, match="api_key_env") as caught:
        built.check_batch(score(built, group(0, "a")))
    assert server.requests[0].headers["Authorization"] == "Bearer sk-very/secret"
    assert "secret" not in caplog.text + str(caught.value)


def test_a_missing_key_or_column_is_refused_at_the_start(server, monkeypatch):
    monkeypatch.delenv("JUDGE_KEY", raising=False)
    with pytest.raises(UserError, match=r"reward\.judge\.api_key_env names JUDGE_KEY, which is not set"):
        judge(server, api_key_env="JUDGE_KEY")
    with pytest.raises(UserError, match=r"reward\.judge\.template holds \{rubric\}"):
        judge(server, template="{completion} {rubric}")


@pytest.mark.parametrize("key", ["1", "12345678"])
def test_a_key_that_looks_like_a_score_does_not_change_it(server, monkeypatch, key):
    monkeypatch.setenv("LOCAL_KEY", key)
    server.answer = lambda body: says("Score: 1.2345678") if "messages" in body else [0.12345678]
    for source in (http, judge):
        with source(server, api_key_env="LOCAL_KEY") as built:
            assert totals(built, group(0, "a")) == [pytest.approx(0.12345678)]
        server.has_started = False


@pytest.mark.parametrize("key", ["hush", "sk-" + "hush" * 100])
@pytest.mark.parametrize("wrap", [says, lambda text: [text], lambda text: {"error": text}, str.encode])
@pytest.mark.parametrize("source", [http, judge])
def test_a_key_of_any_length_is_not_logged_from_a_successful_reply(server, monkeypatch, caplog, key, wrap, source):
    monkeypatch.setenv("LOCAL_KEY", key)
    server.answer = lambda body: wrap(f"Bad: {key}")
    with source(server, api_key_env="LOCAL_KEY", retries=0) as built:
        assert totals(built, group(0, "a")) == [None]
    assert "reward." in caplog.text and "hush" not in caplog.text


def test_the_http_clients_own_log_has_no_secret(server, caplog):
    caplog.set_level(logging.INFO)
    server.answer = lambda body: [1.0]
    with rewards({"api": HttpSource(url=f"{server.url}?code=swordfish")}):
        assert "HTTP Request" in caplog.text and "swordfish" not in caplog.text
