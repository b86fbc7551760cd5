"""Downloads through the real hub library, from a hub on loopback."""

import threading
from collections import Counter

import pytest

from recipe_components.models.hub import fetch, hub_errors, weight_files
from recipe_engine import OptionError, RecipeError

NAME = "team/tiny"


@pytest.fixture
def shards(hub, saved_model, monkeypatch):
    """Publishes a sharded model, and returns its shards' contents. Nobody waits between tries."""
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.publish(NAME, folder := saved_model(shard_size="50KB"))
    return {path.name: path.read_bytes() for path in sorted(folder.glob("*.safetensors"))}


def contents(paths):
    return {path.name: path.read_bytes() for path in paths}


def fail(hub, request, status, times=1000):
    """Answer one kind of request with a status, and count all requests."""
    counts = Counter()

    def intercept(*asked):
        counts[asked] += 1
        return status if asked == request and counts[asked] <= times else None

    hub.intercept = intercept
    return counts


def test_shards_arrive_at_the_same_time_with_progress_and_only_once(hub, shards, capsys):
    everyone = threading.Barrier(len(shards), timeout=10)

    def meet(method, filename):
        if method == "GET" and filename in shards:
            everyone.wait()

    hub.intercept = meet
    assert contents(weight_files(NAME, {})) == shards and len(shards) > 2
    output = capsys.readouterr()
    assert f"{len(shards)}/{len(shards)}" in output.err and not output.out
    counts = fail(hub, None, None)
    assert contents(weight_files(NAME, {})) == shards
    assert not any(filename in shards for _, filename in counts) and NAME not in capsys.readouterr().err


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_and_then_named_as_the_cause(hub, shards, status, method):
    shard = list(shards)[1]
    counts = fail(hub, (method, shard), status)
    with pytest.raises(OptionError, match=f"HTTP {status} .* for {shard}. Try again later"), hub_errors("model", NAME):
        weight_files(NAME, {})
    assert 6 <= counts[method, shard] <= 7
    fail(hub, (method, shard), status, times=3)
    assert contents(weight_files(NAME, {})) == shards


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors.index.json", "generation_config.json"])
def test_a_run_takes_no_file_for_missing_that_the_hub_is_too_busy_for(hub, shards, train, filename):
    fail(hub, ("HEAD", filename), 503)
    with pytest.raises(RecipeError, match=f"HTTP 503 .* for {filename}"):
        train(model__pretrained_model_name_or_path=NAME)


def test_a_shard_that_is_not_there_is_still_called_missing(hub, shards):
    del hub.files(NAME)[shard := list(shards)[1]]
    with pytest.raises(FileNotFoundError, match=f"it lacks {shard}$"):
        weight_files(NAME, {})


def test_the_cache_serves_while_the_hub_is_down_or_offline(hub, shards, monkeypatch):
    weight_files(NAME, {})
    assert fetch(NAME, "absent.json", {}) is None
    hub.intercept = lambda *asked: 503
    assert contents(weight_files(NAME, {})) == shards and fetch(NAME, "absent.json", {}) is None
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert contents(weight_files(NAME, {})) == shards and fetch(NAME, "never_asked.json", {}) is None


def test_a_download_that_is_taken_up_again_while_the_hub_is_down_says_so(hub, shards):
    weight_files(NAME, {})[1].unlink()
    hub.intercept = lambda *asked: 503
    with pytest.raises(OptionError, match=f"HTTP 503 .* for {list(shards)[1]}"), hub_errors("model", NAME):
        weight_files(NAME, {})


def test_shards_in_a_subfolder_come_from_the_commit_of_their_index(hub, shards):
    hub.commit(NAME, files := {f"unet/{name}": data for name, data in hub.files(NAME).items()})

    def move_branch(method, filename):
        if method == "GET" and filename.endswith("index.json"):
            hub.commit(NAME, dict.fromkeys(files, b"other"))

    hub.intercept = move_branch
    assert contents(weight_files(NAME, {"subfolder": "unet"})) == shards
