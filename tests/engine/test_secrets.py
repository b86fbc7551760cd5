"""No secret is written down, and a run whose secret was left out still resumes."""

import os
import re
import string
from pathlib import Path
from unittest import mock
from urllib.parse import quote, urlencode, urlunsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipe_engine import load_recipe
from recipe_engine.config.secrets import without_secrets
from recipe_engine.config.writer import to_yaml
from recipe_engine.run_records import RECIPE_AS_RUN
from tests.helpers import assert_identical, folder_contents

TYPED = {"_target_": "tests.parts.Typed"}
HOLDING_SECRETS = [
    "ftp://ann@corp.example:hush@host/a",
    "s3://key:hu/sh@bucket/a",
    "s3://key:1234/hush@bucket/a",
    "sftp://me:h#u?s@h/hush@host/a",
    "postgresql://host/db?user=me&password=hush",
    "https://store.example/a?sv=2024&sig=hush%2F1%3D&sp=r",
    "https://b.example/a?X-Amz-Credential=hush1&X-Amz-Signature=hush2&X-Amz-Security-Token=hush3",
    "https://host.example/a#access_token=hush",
    "https://host.example/a?next=https%3A%2F%2Fme%3Ahush%40other.example",
    "ftp://me:my hush phrase@host/a",
    "jdbc:sqlserver://host;user=me;password=hush",
    "https://host.example/a?next=https://other.example&sig=hush",
    "zip://a.jsonl::ftp://me:hush@host/a.zip",
    "curl https://me:hush1@a.example and then https://b.example?api-key=hush2",
    {"auth": ["ann", "hush"]},
    {"auth": ["hush-a-key-and-no-name", ""]},
    {"client_kwargs": {"credentials": {"id": "hush1", "keys": ["hush2"]}}},
    {"headers": {"X-Api-Key": "hush1", "Cookie": "hush2"}},
    {"headers": [["Authorization", "Bearer hush1"], "X-Auth-Token: hush2"]},
    ["upload", "--password", "hush1", "--token=hush2"],
    [[{"mirrors": ["https://me:hush@a.example"]}]],
    {"a-password": "hush1", "a_password": "hush2", "é_secret": "hush3"},
]


def recipe_holding(value):
    return load_recipe("smoke/full", {"callbacks.x": TYPED | {"anything": value}})


def value_read_back(recipe):
    Path("saved.yaml").write_text(to_yaml(recipe), encoding="utf-8")
    with mock.patch.dict(os.environ, {variable: secret for secret, variable in recipe.secrets.items()}):
        return load_recipe("saved.yaml").specs["callbacks.x"].options["anything"]


@pytest.mark.parametrize("value", HOLDING_SECRETS, ids=str)
def test_a_secret_is_left_out_of_the_saved_recipe_and_comes_back_from_its_variable(value):
    recipe = recipe_holding(value)
    assert not re.search("hu/?sh", to_yaml(recipe) + without_secrets(str(value), recipe.secrets))
    assert value_read_back(recipe) == value


@pytest.mark.parametrize("password", ["007", 7654321, 1.5, "no", "a\\", "${x}"])
def test_a_password_comes_back_as_what_it_was(password):
    recipe = recipe_holding({"password": password.replace("${", "\\${") if isinstance(password, str) else password})
    assert "oc.env" in to_yaml(recipe) and value_read_back(recipe) == {"password": password}


@pytest.mark.parametrize(
    "value",
    [
        "hf://datasets/team/rows@main/a.jsonl",
        "http://127.0.0.1:9000/bucket/run@2?page=1",
        "http://localhost:5000/@ann",
        "ssh://git@host.example/team/rows.git",
        {"pad_token": "<pad>", "weights": {"auth": 3}, "labels": ["password", "billing"]},
    ],
    ids=str,
)
def test_what_only_looks_like_a_secret_is_saved(value):
    assert "oc.env" not in to_yaml(recipe_holding(value))


@given(
    scheme=st.sampled_from(["https", "ftp", "s3", "postgresql+psycopg"]),
    user=st.sampled_from(["", "ann", "ann@corp.example"]),
    secret=st.text(string.ascii_letters + string.digits + "/?#&=+%:;[]!*é-_", min_size=1).filter(
        lambda s: "://" not in s
    ),
    host=st.sampled_from(["host", "a.example", "10.0.0.1:8080", "[::1]:21"]),
    parameter=st.sampled_from([None, "sig", "Signature", "X-Goog-Signature", "password", "key", "access_token"]),
    is_encoded=st.booleans(),
)
def test_whatever_password_or_signature_a_url_is_made_with_is_hidden_and_nothing_else(
    scheme, user, secret, host, parameter, is_encoded
):
    def url(password, signature):
        query = f"{urlencode({'v': '1 2'})}&{parameter}={signature}&z=3" if parameter else ""
        return urlunsplit((scheme, f"{user}:{password}@{host}", "/a/b.jsonl", query, ""))

    typed = url("x" + (quote(secret, safe="") if is_encoded else secret), quote(secret, safe=""))
    assert without_secrets(f"cannot reach {typed} now", ()) == f"cannot reach {url('***', '***')} now"


def test_a_resume_names_the_variable_and_takes_a_renewed_secret(train, cli, monkeypatch):
    def signed(signature):
        return {"dataset__template_variables": {"source": f"https://a.example/rows?sig={signature}"}}

    train(output_dir="run", step_scheduler__max_steps_this_run=2, **signed("hush"))
    assert not any(b"hush" in content for content, _ in folder_contents(Path("run")).values())
    refused = cli("run/recipe.yaml")
    (variable,) = re.findall(r"Set the environment variable (\w+)", refused.err)
    assert refused.status == 2 and "dataset.template_variables.source" in refused.err
    monkeypatch.setenv(variable, "renewed")
    assert "Finished 3 steps" in cli("run/recipe.yaml").out
    assert not any(b"renewed" in content for content, _ in folder_contents(Path("run")).values())


def test_a_run_that_an_earlier_release_saved_with_its_secret_resumes_and_does_not_show_it(train, cli, caplog):
    settings = {"dataset__template_variables": {"source": "https://a.example/rows?sig=hush"}, "output_dir": "run"}
    with mock.patch("recipe_engine.config.loading.find_secrets", return_value={}):
        train(step_scheduler__max_steps_this_run=2, **settings)
    Path("run", RECIPE_AS_RUN).unlink()
    assert "hush" in Path("run/recipe.yaml").read_text()
    assert cli("report", "run").status == 0 and "sig=hush" not in Path("report.html").read_text().replace(
        "\\u003d", "="
    )
    assert_identical(train(**settings).weights, train().weights)
    assert "hush" not in Path("run/recipe.yaml").read_text() + caplog.text


def test_a_token_that_the_shell_has_put_in_is_saved_as_its_own_variable(monkeypatch):
    monkeypatch.setenv("CHAT_TOKEN", "expanded-by-a-shell")
    assert "hooks/${oc.env:CHAT_TOKEN}" in to_yaml(recipe_holding("https://a.example/hooks/expanded-by-a-shell"))


def test_a_password_from_a_variable_of_any_name_is_saved_as_that_variable(monkeypatch):
    monkeypatch.setenv("MINE", "hush")
    assert "ftp://me:${oc.env:MINE}@host" in to_yaml(recipe_holding("ftp://me:${oc.env:MINE}@host"))


def test_a_message_shows_no_password(cli):
    result = cli("smoke/full", "--checkpoint.remote", "nowhere://me:hu/sh@host/a?sig=hush")
    assert result.status == 2 and "nowhere://" in result.err and not re.search("hu/?sh", result.err)
