import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipe_components.checkpoint import export_checkpoint
from recipe_components.export.hugging_face import HuggingFaceExport
from recipe_engine import Stage, Transform
from tests.helpers import assert_identical, flip_a_bit, folder_contents, write_jsonl

TOKENS = torch.arange(3, 40)[None]


@torch.no_grad()
def assert_same_logits(stock, trained, tolerance=1e-4):
    torch.testing.assert_close(stock(TOKENS).logits, trained.run.model.eval()(TOKENS).logits, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("architecture", "peft"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("qwen3", {"modules_to_save": ["lm_head"]}),
        ("gpt2", {}),
        ("mixtral", {}),
    ],
    ids=str,
)
def test_an_adapter_exports_alone_or_merged_and_stock_libraries_give_the_trained_logits(
    train, saved_model, architecture, peft
):
    trained = train(architecture, peft={"rank": 4, **peft})
    base = AutoModelForCausalLM.from_pretrained(saved_model(architecture))
    with pytest.raises(AssertionError):
        assert_same_logits(base, trained, tolerance=1e-2)
    export_checkpoint(trained.folder, "adapter")
    export_checkpoint(trained.folder, "merged", merge=True)
    assert_same_logits(PeftModel.from_pretrained(base, "adapter"), trained)
    assert_same_logits(AutoModelForCausalLM.from_pretrained("merged"), trained)
    assert not Path("adapter/config.json").exists() and not list(Path("merged").glob("adapter*"))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {"swap": True}), ("mixtral", {}), ("gpt2", {"transforms__freeze__patterns": ["h.0", "wte"]})],
)
def test_an_earlier_checkpoint_of_a_whole_model_exports(train, cli, architecture, settings):
    trained = train(architecture, step_scheduler__ckpt_every_steps=1, **settings)
    before = folder_contents(trained.folder)
    assert cli("export", trained.folder, "--to", "out", "--step", "2").status == 0
    assert folder_contents(trained.folder) == before
    stock, two_steps = (
        AutoModelForCausalLM.from_pretrained("out"),
        train(architecture, step_scheduler__max_steps=2, **settings),
    )
    assert_identical({name: stock.get_parameter(name).detach() for name in two_steps.weights}, two_steps.weights)
    assert_same_logits(stock, two_steps)
    assert (stock.lm_head.weight is stock.get_input_embeddings().weight) == (architecture != "mixtral")


def test_an_export_has_the_template_and_its_stop_token_and_needs_no_data(train, cli):
    data = write_jsonl(Path("rows.jsonl").resolve(), [{"question": "a", "answer": "b"}])
    trained = train(dataset__path=data, model__config__eos_token_id=0, tokenizer__chat_template="chatml", peft=True)
    data.unlink()
    result = cli("export", trained.folder / "checkpoints/step_000003", "--to", "out", "--merge")
    assert result.status == 0 and "warning" not in result.err
    assert AutoTokenizer.from_pretrained("out").chat_template == trained.run.tokenizer.chat_template
    assert (
        Path("out/generation_config.json").read_text() == (trained.folder / "model/generation_config.json").read_text()
    )


def test_a_merge_never_holds_the_matrices_of_the_base(train, monkeypatch):
    trained, write, held = train(peft=True, swap=True), HuggingFaceExport.write, []

    def watched(self, *arguments):
        write(self, *arguments)
        held.extend(
            item.untyped_storage().nbytes() for item in self.model.module.parameters() if not item.requires_grad
        )

    monkeypatch.setattr(HuggingFaceExport, "write", watched)
    export_checkpoint(trained.folder, "out", merge=True)
    assert max(held) == 32 * 4, "a norm's weight"
    assert_same_logits(AutoModelForCausalLM.from_pretrained("out"), train(peft=True))


class Doubles(Transform):
    stage = Stage.ADAPT

    def apply(self, model):
        return model

    def after_load(self, model):
        model.model.layers[0].mlp.up_proj.weight.data *= 2


def test_an_export_has_what_a_users_transform_did_to_the_frozen_weights(train):
    trained = train(peft={"target_modules": ["q_proj"]}, transforms__doubles={"_target_": Doubles})
    export_checkpoint(trained.folder, "out", merge=True)
    assert_same_logits(AutoModelForCausalLM.from_pretrained("out"), trained)


@pytest.mark.parametrize("settings", [{}, {"peft": True}])
def test_the_result_and_an_export_can_be_rounded_to_16_bits(train, settings):
    exact, rounded = train(**settings), train(callbacks__export__dtype="bf16", **settings)
    export_checkpoint(exact.folder, "out", dtype="bf16")
    expected, *others = (
        load_file(next(path.glob("*.safetensors")))
        for path in (exact.folder / "model", rounded.folder / "model", Path("out"))
    )
    for other in others:
        assert_identical(other, {name: value.bfloat16() for name, value in expected.items()})
    assert settings or json.loads(Path("out/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run --to out --merge", "has no adapter"),
        ("run --to out --step 7", "no checkpoint of step 7. It has 3, 2, 1."),
        ("run --to out --step best", "no checkpoint is of a validated step"),
        ("run --to out --step 1", "step_000001 is damaged"),
        ("run --to run/model", "left alone"),
        ("run/model --to out", "is not a run's folder"),
        ("run", "--to"),
    ],
)
def test_a_bad_export_is_refused_and_writes_nothing(train, cli, words, cause):
    train(output_dir="run", step_scheduler__ckpt_every_steps=1)
    flip_a_bit(Path("run/checkpoints/step_000001/model.safetensors"))
    before = folder_contents(Path())
    result = cli("export", *words.split())
    assert result.status == 2 and cause in result.err and folder_contents(Path()) == before
