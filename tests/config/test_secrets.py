"""What counts as a secret, and what does not."""

import json
import os

import pytest

from rlhf.config import secrets
from rlhf.config.schema.run import LogConfig
from rlhf.config.secrets import HIDDEN, hide, hide_arguments, redact, redact_message

KEY = "sk-proj-Tq81mZk20vXw9LbN"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())
    monkeypatch.setattr(secrets, "_interpolated", set())
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("key", "text", "secret"),
    [
        ("url", "https://me:@@@host/v1", "swordfish"),
        ("url", "https://me:@@@host:8000/v1", "p@ss/w#rd"),
        ("url", "https://@@@host/v1", "swordfish"),
        ("url", "https://host/v1?api-version=2024-02-01&code=@@", "swordfish=="),
        ("url", "https://host:8000/v1?anything=@@", "swordfish"),
        ("url", "https://host/hooks/@@/score", "Xk29fLq0Zp81mNw7Rt5Yb3"),
        ("command", "server --password @@ --port 80", "swordfish"),
        ("command", "server --password '@@' --port 80", "two words"),
        ("command", "server --verbose --api-key=@@", "swordfish"),
        ("command", "server --token @@", "swordfish"),
        ("command", "mysql -u root -p@@ notes", "sw0rdfish"),
        ("command", "server -p @@", "sw0rdfish"),
        ("command", "curl -u me:@@ host", "swordfish"),
        ("command", "docker run -e PGPASSWORD=@@ image", "swordfish"),
        ("command", "server postgresql://me:@@@db/notes", "swordfish"),
        ("command", "server 'host=db password=@@ user=me'", "swordfish"),
        ("command", "remote --header 'Authorization: Bearer @@'", "swordfish"),
        ("command", "remote -H 'X-Api-Key: @@'", "swordfish"),
        ("command", 'server --config \'{"apiKey": "@@"}\'', "swordfish"),
        ("system_prompt", "Call the API with @@.", KEY),
        ("system_prompt", "Log in with password: @@ and answer.", "hunter22"),
        ("template", "See https://host/page?q=cats&token=@@ first.", "swordfish"),
        ("train", "https://host/data.csv?X-Amz-Date=@@", "20270101"),
    ],
)
def test_only_the_secret_leaves_a_text(key, text, secret):
    hidden = hide({key: text.replace("@@", secret, 1)})
    assert hidden == {key: text.replace("@@", HIDDEN, 1)} == hide(hidden)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_key": "swordfish"},
        {"openaiApiKey": "swordfish"},
        {"password": 123456},
        {"key": "swordfish7"},
        {"github_token": "swordfish7"},
        {"client": {"credentials": [{"user": "swordfish"}]}},
        {"extra_headers": {"X-Team": "swordfish"}},
        {"database": "mysql://me:swordfish@db"},
        {"arguments": ["--password", "a swordfish"]},
        {"token": "swordfish"},
        {"auth": ["me", "swordfish"]},
        {"api_key_2": "swordfish7"},
        {"password_db": "swordfish7"},
        {"arguments": ["-u", "me:swordfish"]},
        {"anything": "token-swordfish1"},
        {"anything": "7swordfish8"},
        {"anything": "12345678-aaaa-bbbb-cccc-123456789abc"},
        {"anything": "swordfish81mZk20vXw9LbN"},
        {"login": "swordfish7"},
    ],
)
def test_a_secret_leaves_any_kwargs(kwargs):
    stored = json.dumps(hide({"env": {"kwargs": kwargs}}))
    assert HIDDEN in stored and "swordfish" not in stored and "123456" not in stored


@pytest.mark.parametrize("password", ["Summer2024!", "P@ssw0rd", "Admin@123", "Tr0ub4dor", "s3cr3t", "my-secret-value"])
def test_what_looks_like_a_password_is_hidden_under_any_name(password):
    assert hide({"kwargs": {"db": password}}) == {"kwargs": {"db": HIDDEN}}
    secrets._known.clear()
    assert hide_arguments([f"env.kwargs.db={password}"]) == [f"env.kwargs.db={HIDDEN}"]


def test_a_secret_that_one_key_gives_away_leaves_the_others():
    config = {"system_prompt": "Log in with swordfish7.", "kwargs": {"again": "swordfish7", "password": "swordfish7"}}
    hide(config)  # As `restore` does, before anything is written.
    assert "swordfish" not in str(hide(config))


def test_a_folder_whose_name_looks_random_stays_in_messages():
    hide_arguments(["fork", "runs/lr1e5bs32seed0", "run.dir=runs/lr3e5bs64seed1", "model.name=secret-model-2"])
    message = "Go on with runs/lr1e5bs32seed0 or runs/lr3e5bs64seed1, from secret-model-2."
    assert redact_message(message) == message


def test_ordinary_settings_stay():
    os.environ.update(POSTGRES_PASSWORD="postgres", OPENAI_API_KEY="EMPTY", MODEL="Qwen/Qwen3-0.6B", PWD="/gone1")
    secrets.note_interpolations("name: ${oc.env:MODEL}")
    config = {
        "model": {"name": "Qwen/Qwen3-0.6B", "revision": "0123456789abcdef0123456789abcdef01234567"},
        "train": ["sk-SK-prompts-2024.csv", "owner/sk-gpt2-medium-v1", "/gone1/data.csv"],
        "system_prompt": "You know postgres. Secret: a digit, in <secret> tags. See https://host/a?q=1, or me@host.",
        "url": "http://localhost:8000/v1/@me?api-version=2024-02-01",
        "command": "python --no-auth server.py --port 8080 --sort-key name --password-file /pw -p 80:80 -p py3.12",
        "kwargs": {
            **{"answer_key": "ground_truth", "stop_token": "<|im_end|>", "max_tokens": 100000, "secret": 7},
            **{"api_key_env": "MY_KEY", "use_auth": True, "model": "Qwen/Qwen2.5-7B-Instruct", "token": "yes"},
            **{"cache": "/cache/0123456789abcdef0123456789abcdef", "headers": {"Content-Type": "application/json"}},
            "alphabet": "abcdefghijklmnopqrstuvwxyz0123456789",
            **{"secret_word": "banana", "secret_number": 123456, "key_column": "answer_12", "token_limit": 100000},
            "models": ["gpt-4o-mini-2024-07-18", "mistralai/Mixtral-8x22B-v0.1", "Qwen3-30B-A3B-Instruct-2507-FP8"],
            "metrics": ["pass@100", "rouge1", "math500", "bfloat16", "w4a16", "fp8_e4m3", "e2e4", "x^2+10*y"],
            "words": ["secretary", "secret_word", "password", "me12@host.org", "#ff00aa", "%Y-%m-%d", "$12.50"],
            "rubric": "Give the secret: a word.",
        },
    }
    assert hide(config) == config


def test_a_value_from_the_environment_is_stored_as_its_variable():
    os.environ.update(JUDGE_TOKEN="swordfish7", ANY="opensesame")
    secrets.note_interpolations("a: ${oc.env:ANY,none}")
    kwargs = {"a": "opensesame", "b": "use swordfish7!", "headers": {"Authorization": "Bearer swordfish7"}}
    assert hide({"kwargs": kwargs})["kwargs"] == {
        "a": "<hidden-secret:ANY>",
        "b": "use <hidden-secret:JUDGE_TOKEN>!",
        "headers": {"Authorization": "Bearer <hidden-secret:JUDGE_TOKEN>"},
    }


@pytest.mark.parametrize(
    "arguments",
    [
        ["env.kwargs.password=a swordfish"],
        ["env.kwargs={user: me, password: swordfish}"],
        ['env.kwargs={"password":"swordfish"}'],
        ["reward.a.kwargs.headers.X-Team=swordfish"],
        ["env.mcp.a.command=server --password swordfish"],
        ["env.mcp.a.command=[server,--password,swordfish]"],
        ["env.mcp.a.command=[server, --password, swordfish]"],
        ['env.mcp.a.command=["server", "--password", "swordfish"]'],
        ["env.kwargs.anything=swordfish-secret-1"],
        ["env.mcp.a.command=server -p swordfish1"],
        ["--api-key", "swordfish"],
    ],
)
def test_a_command_line_loses_its_secrets(arguments):
    first, *rest = hide_arguments(["train.steps=3", *arguments])
    assert first == "train.steps=3" and "swordfish" not in str(rest)


def test_other_text_loses_a_secret_unless_that_is_an_ordinary_word():
    hide({"kwargs": {"password": "postgres", "api_key": 'a"b12345'}, "url": "http://host?model=gpt-4o"})
    assert redact(json.dumps('postgres, gpt-4o and a"b12345')) == f'"postgres, gpt-4o and {HIDDEN}"'
    assert "swordfish" not in redact_message("Try `['server', '--password', 'swordfish']`, or ftp://me:swordfish@host.")


def test_a_password_inside_a_variable_is_blanked_too():
    os.environ["DATABASE_URL"] = "postgresql://me:swordfish7@db/notes"
    secrets.restore(LogConfig())
    assert redact("No way into postgresql://me:swordfish7@db.") == f"No way into postgresql://me:{HIDDEN}@db."
