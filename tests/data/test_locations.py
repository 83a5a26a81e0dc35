"""No message shows what a URL holds in secret."""

import pickle

import pytest

import moe_transformer as moe
from moe_transformer import UserError
from moe_transformer.core.errors import TrainingError, without_secrets
from moe_transformer.data import locate


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://host/a.txt?token=SECRET&x=1: no.", "https://host/a.txt?***: no."),
        ("(at https://host:8080/a?SECRET).", "(at https://host:8080/a?***)."),
        ("'https://host/a#access_token=SECRET'", "'https://host/a#***'"),
        ("https://SECRET@host/a", "https://***@host/a"),
        ("hf:https://me:SE@CRET@host/a?k=SECRET", "hf:https://***@host/a?***"),
        ("s3://KEY:SE/CRET@bucket/a and gs://b/a?sig=SECRET", "s3://***@bucket/a and gs://b/a?***"),
        ("/home/me/https:/me:SECRET@host/a", "/home/me/https:/***@host/a"),
    ],
)
def test_a_user_a_password_and_a_query_are_hidden(text, shown):
    assert without_secrets(text) == without_secrets(shown) == shown
    for kind in (UserError, TrainingError):
        assert str(kind(text)) == str(pickle.loads(pickle.dumps(kind(text)))) == shown


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/lab/corpus@v2/a.txt",
        "s3://bucket/year=202?/part-??.jsonl",
        "gs://bucket/run@300 is gone. Is it me@host?",
        "http://host:8080/run@300",
        "runs/a@300, a?b=c",
    ],
)
def test_revisions_wildcards_and_steps_are_shown(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize(
    "url", ["https://me:SECRET@host/a", "s3://KEY:SECRET@bucket/a", "gs://bucket/a?token=SECRET"]
)
def test_a_url_with_a_secret_is_refused_before_it_is_stored_or_sent(url, tmp_path):
    for refuse in (lambda: locate(url), lambda: moe.prepare(tmp_path, url)):
        with pytest.raises(UserError, match=r"\*\*\*") as caught:
            refuse()
        assert "SECRET" not in str(caught.value)
