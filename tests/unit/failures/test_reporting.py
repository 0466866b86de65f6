"""The log gets the whole of an error, less its secrets, and everyone else gets a reference."""

import re

import pytest

from stepwire import ConfigurationError, InvalidInput, ToolError, report_failure
from stepwire.failures import redact


def test_a_hidden_error_and_its_record_share_a_reference(caplog):
    error = ExceptionGroup("tasks", [OSError("Ann owes 500; password=hunter2 \ud800")])

    text = report_failure(error, session="chat:1", run_id="run-1")

    pattern = r"An unexpected error occurred \(OSError\)\. Reference: (\w{8})\."
    [record] = caplog.records
    assert record.reference == re.fullmatch(pattern, text)[1]
    assert f"reference {record.reference}, session chat:1, run_id run-1" in record.message
    assert "Ann owes 500; password=[redacted] ?" in record.message


@pytest.mark.parametrize(
    ("error", "start"),
    [
        (ToolError("The bank declined."), "The bank declined."),
        (ToolError("long " * 9000), "long long"),
        (ToolError(), "An unexpected error occurred (ToolError)"),
        (InvalidInput("No such city."), "No such city."),
        (ConfigurationError("Cannot open /srv/ledger.db"), "An unexpected error occurred"),
    ],
)
def test_only_text_that_was_raised_to_be_shown_passes(error, start):
    text = report_failure(error)
    assert text.startswith(start)
    assert len(text) <= 2000


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("key sk-proj-abc123DEF456 is bad", "key [redacted] is bad"),
        ("API key provided: hunt***r2. See", "API key provided: [redacted]. See"),
        ("GET /v1?key=abc123&alt=sse", "GET /v1?key=[redacted]&alt=sse"),
        ("Authorization: Bearer abcdefghijkl.mn", "Authorization: Bearer [redacted]"),
        ("{'Authorization': 'Basic YTpi'}", "{'Authorization': 'Basic [redacted]'}"),
        ("postgres://app:hunter2@db/shop", "postgres://app:[redacted]@db/shop"),
        ("host=db password=hunter2 user=app", "host=db password=[redacted] user=app"),
        ("Server=db;Pwd='a b';", "Server=db;Pwd=[redacted];"),
        ("a task-oriented sk-learn-style Bearer token, Basic plan", None),
    ],
)
def test_what_is_shaped_like_a_secret_is_masked(text, redacted):
    assert redact(text) == (redacted or text)


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("SHOP_PASSWORD", "correct-horse", True),
        ("DB_PASSWORD_PROD", "swordfish", True),
        ("SECRET_KEY_BASE", "plainwords", True),
        ("ACME_API_KEY", "plainwords", True),
        ("STRIPE_KEY", "rk9f3Kq81Zx", True),
        ("GITHUB_TOKEN", "onlylettersbutverymanyofthem", True),
        ("CACHE_KEY_PREFIX", "production", False),
        ("CACHE_KEY", "production", False),
        ("SORT_KEY", "created_at", False),
        ("MAX_TOKENS", "10000000", False),
        ("SECRET_NAME", "billing-2024", False),
        ("API_KEY_FILE", "/run/keys/1", False),
        ("USE_TOKEN", "true", False),
        ("KEYBOARD_DIR", "/home/someone/project", False),
    ],
)
def test_a_variable_is_masked_only_if_it_holds_a_secret(name, value, is_secret, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redact(f"in {value}.") == ("in [redacted]." if is_secret else f"in {value}.")
