import pickle

import pytest

from members.errors import InputError, StorageError
from members.redaction import redacted, redacted_settings, was_redacted

SECRET_URLS = {
    "https://ann:hunter2@host/t.csv": "https://***@host/t.csv",
    "https://hunter2@host/t.csv": "https://***@host/t.csv",
    "HTTPS://ann@work.org:hunter2@host:8443/t.csv": "HTTPS://***@host:8443/t.csv",
    "sftp://ann:hun@ter2@host/t.csv": "sftp://***@host/t.csv",
    "s3://KEY:hun/ter2@bucket/t.csv": "s3://***@bucket/t.csv",
    "ftp://ann:hun ter?2@host/t.csv": "ftp://***@host/t.csv",
    "https://ann@work.org:hun/ter2@host/t.csv": "https://***@host/t.csv",
    "redis://:hunter2@host": "redis://***@host",
    "zip://t.csv::https://ann:hunter2@host/a.zip": "zip://t.csv::https://***@host/a.zip",
    "https://host/t.csv?sv=1&sig=hun/ter%2B2=": "https://host/t.csv?***",
    "https://host/my table.csv?name=UTF-8''t&Signature=hunter2": "https://host/my table.csv?***",
    "https://host/t.csv?hunter2": "https://host/t.csv?***",
    "https://host/t.csv#access_token=hunter2": "https://host/t.csv#***",
    "https://host/t.csv?dl=1&rlkey=hunter2": "https://host/t.csv?dl=1&***",
    "az://box/t.csv?sig=hunter2": "az://box/t.csv?***",
}


@pytest.mark.parametrize(("url", "clean"), SECRET_URLS.items())
def test_a_url_loses_its_secret_in_settings_and_in_sentences(url, clean):
    assert redacted_settings({"reuse": [url]}) == {"reuse": [clean]}
    assert redacted(f"cannot open '{url}': 403") == f"cannot open '{clean}': 403"
    assert (redacted_settings(clean), was_redacted(clean), was_redacted(url)) == (clean, 1, 0)


@pytest.mark.parametrize(
    "address",
    [
        "https://host:8080/npm/sets@2/t.csv",
        "http://[::1]:8080/sets@2/t.csv",
        "hf://datasets/ann/set@main/t.csv",
        "abfs://box@account.dfs.core.windows.net/t.csv",
        "https://host/t.csv?download=true",
        "s3://bucket/why?/run#1",
        "/data/a:b@c/t?v=2.csv",
    ],
)
def test_an_address_without_a_secret_is_stored_whole(address):
    assert redacted_settings(address) == address


def test_values_are_hidden_by_their_names():
    names = ["token", "HF_TOKEN", "apiKey", "api-key", "db_password", "aws_secret_access_key"]
    names += ["openai_key", "HF_KEY", "db_pass", "api_key_prod", "password2", "pw", "cookie"]
    secret = dict.fromkeys(names, "hunter2") | {"password": 123456}
    plain = {"tokenizer": "bert", "max_tokens": 512, "pad_token": "[PAD]", "label_key": "y"}
    plain |= {"dims_per_token": 64, "use_auth": True}
    assert redacted_settings(secret | plain) == dict.fromkeys(secret, "***") | plain
    given = ["host=db password=a/b user=ann", "Name=n;AccountKey=a==;x=1", "--api-key", "k", "-v"]
    hidden = [
        "host=db password=*** user=ann",
        "Name=n;AccountKey=***;x=1",
        "--api-key",
        "***",
        "-v",
    ]
    assert redacted_settings(given) == hidden and all(map(was_redacted, hidden[:2]))
    assert redacted_settings("/data/key=a/t.csv") == "/data/key=a/t.csv"
    assert redacted_settings({"auth": ["ann", {"a": "b"}]}) == {"auth": ["***", {"a": "***"}]}


@pytest.mark.parametrize("kind", [InputError, StorageError])
def test_an_error_holds_no_secret(kind):
    error = kind("https:/ann:hunter2@host failed with url: /t.csv?sig=hunter2 (403)")
    assert str(error) == "https:/***@host failed with url: /t.csv?*** (403)"
    assert b"hunter2" not in pickle.dumps(error)
