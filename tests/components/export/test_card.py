import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

from recipe_components.checkpoint import export_checkpoint
from recipe_engine import Callback
from tests.helpers import chat, write_jsonl
from tests.hub import Hub
from tests.small_tokenizers import TEMPLATE

TOKENS = torch.arange(3, 40)[None]


def loading_lines(folder):
    return re.search(r"(`{3,})python\n(.*?)\n\1\n", Path(folder, "README.md").read_text(), re.DOTALL)[2]


@pytest.mark.parametrize("merge", [False, True])
def test_the_lines_in_the_card_load_the_trained_model_with_its_config(
    train, hub, saved_model, monkeypatch, caplog, merge
):
    commit = hub.publish("team/base", saved_model())
    system = {"role": "system", "content": 'Say "```" <b>\n# twice'}
    data = write_jsonl(Path("rows.jsonl").resolve(), [{"messages": [system, *chat("a", "b")]}])
    changes = {"rms_norm_eps": 0.01, "eos_token_id": 0}
    model = {"pretrained_model_name_or_path": "team/base", "config": changes}
    trained = train(model=model, peft=True, dataset__path=data, validation_dataset__path=data)
    assert re.search("model.config sets .*rms_norm_eps.*, which peft's files have no place for", caplog.text)
    hub.publish("team/base", saved_model("qwen3"))
    export_checkpoint(trained.folder, "out", merge=merge)
    monkeypatch.chdir("out")
    exec(loading_lines("."), names := {})
    with torch.no_grad():
        torch.testing.assert_close(names["model"](TOKENS).logits, trained.run.model.eval()(TOKENS).logits)
    assert names["messages"][0] == system and 2 in torch.tensor(names["model"].generation_config.eos_token_id)
    card = ModelCard.load("README.md")
    assert card.data.base_model == "team/base" and f"at commit `{commit}`" in card.text
    assert f"| validation | 3 | `val_loss` | {trained.validation[-1]['val_loss']:.4g} |" in card.text
    assert f"| training | 3 | `loss` | {trained.training[-1]['loss']:.4g} |" in card.text
    assert "- Data: `rows.jsonl`." in card.text and "lr: 0.01" in card.text


class Noted(Callback):
    def __init__(self, **notes):
        self.notes = notes


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_a_card_has_no_secret_and_no_path(train, tmp_path, saved_model, monkeypatch, format):
    for variable in ("CALLBACKS_NOTED_API_KEY", "DATASET_TEMPLATE_VARIABLES_TOKEN"):
        monkeypatch.setenv(f"RECIPE_RUN_{variable}", "hunter2hunter2")
    base = shutil.copytree(saved_model(), tmp_path / "private place/base")
    notes = {"api_key": "hunter2hunter2", "url": "https://ann:opensesame@inside.example/x/log?sig=signed"}
    notes |= {"files": [str(tmp_path / "a.txt")], "home": "~/private/b.txt", "flag": f"--out={tmp_path}/c"}
    notes |= {"hook": "https://inside.example/services/signed", "wording": "/think in km/h"}
    trained = train(
        model={"pretrained_model_name_or_path": str(base), "cache_dir": str(tmp_path)},
        peft=True,
        callbacks__noted={"_target_": "tests.components.export.test_card.Noted", **notes},
        step_scheduler__ckpt_every_steps=1,
        tokenizer__chat_template="{{ token[:0] }}" + TEMPLATE,
        dataset__template_variables={"token": "hunter2hunter2", "unread": str(tmp_path)},
    )
    export_checkpoint(trained.folder, "out", format=format, step=2)
    assert "| training | 2 |" in Path("out/README.md").read_text()
    for folder in (trained.folder / "model", Path("out")):
        text = (folder / "README.md").read_text() + (folder / "recipe_run.json").read_text()
        assert "a folder named `base`" in text and "a.txt" in text and "/think in km/h" in text
        assert not re.findall(f"hunter2|opensesame|inside.example|signed|private|{tmp_path.parent}", text)


def test_a_push_is_private_unless_told_otherwise_and_replaces_the_earlier_result(train, cli, hub):
    run = train(peft=True).folder
    first = cli("export", run, "--to", "adapter", "--push", "mine")
    assert first.status == 0 and f"{hub.url}/team/mine" in first.out and hub.private["team/mine"] is True
    assert json.loads(hub.files("team/mine")["adapter_config.json"])["base_model_name_or_path"].startswith("llama")
    assert cli("export", run, "--to", "merged", "--merge", "--push", "team/mine").status == 0
    assert hub.files("team/mine") == {path.name: path.read_bytes() for path in Path("merged").iterdir()}
    assert cli("export", run, "--to", "open", "--push", "team/open", "--public", "--no-verify").status == 0
    assert hub.private["team/open"] is False


@pytest.mark.parametrize(
    ("words", "token", "cause"),
    [
        ("--push team/open", Hub.TOKEN, "exists and is public"),
        ("--push team/new", "hf_another_token", "hf auth login"),
        ("--push a/b/c", Hub.TOKEN, "--push: Repo id must be"),
        ("--public", Hub.TOKEN, "Add --push"),
    ],
)
def test_a_push_that_cannot_be_as_asked_is_refused_before_the_export(train, cli, hub, monkeypatch, words, token, cause):
    hub.commit("team/open", {})
    monkeypatch.setenv("HF_TOKEN", token)
    result = cli("export", train().folder, "--to", "out", *words.split())
    assert result.status == 2 and cause in result.err and token not in result.err
    assert not Path("out").exists() and list(hub.commits) == ["team/open"]


def test_a_push_neither_deletes_nor_publishes_files_that_are_not_the_models(train, cli, hub, saved_model):
    base = shutil.copytree(saved_model(), Path("base").resolve())
    for name in ("rows.jsonl", "trainer_state.json", "LICENSE"):
        (base / name).write_text("{}")
    theirs = dict.fromkeys(("data.npz", "training_args.bin", "model.onnx", "model.gguf"), b"")
    hub.commit("team/mine", theirs | {"pytorch_model.bin": b""})
    run = train(model__pretrained_model_name_or_path=base).folder
    result = cli("export", run, "--to", "out", "--push", "mine", "--public")
    assert result.status == 0 and "not uploaded: rows.jsonl, trainer_state.json." in result.err
    written = {path.name for path in Path("out").iterdir()}
    assert hub.files("team/mine").keys() == theirs.keys() | written - {"rows.jsonl", "trainer_state.json"}


def test_an_export_that_fails_its_verification_is_not_pushed(train, cli, hub, monkeypatch):
    run = train().folder
    monkeypatch.setattr("recipe_components.export.hugging_face.with_stop_tokens", lambda own, further: 0)
    result = cli("export", run, "--to", "out", "--push", "team/mine")
    assert result.status == 1 and "would not stop at <|im_end|>" in result.err and not hub.commits
