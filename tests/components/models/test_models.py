import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from recipe_components.models import CausalLM
from recipe_components.models.names import matches
from recipe_engine import Callback, RecipeError, load_recipe
from recipe_engine.mesh import Mesh, choose_mesh
from tests.helpers import ARCHITECTURES, assert_identical


def loaded(precision="fp32", seed=0, **options):
    source = CausalLM(Mesh(torch.device("cpu"), precision), seed, **options)
    assert all(parameter.is_meta for parameter in source.module.parameters())
    source.load(source.module)
    return source.module.eval()


@pytest.fixture
def copy(saved_model):
    return Path(shutil.copytree(saved_model(), "copy"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_a_model_built_on_meta_equals_the_stock_one(saved_model, examples, architecture, precision, dtype):
    folder = str(saved_model(architecture, torch.bfloat16, "20KB"))
    ours = loaded(precision, pretrained_model_name_or_path=folder)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    assert_identical(dict(ours.named_parameters()), dict(stock.named_parameters()))
    assert torch.equal(ours(examples[0][0]).logits, stock(examples[0][0]).logits)


def test_older_files_load_with_no_prefix_and_in_torchs_own_format(saved_model):
    stock = AutoModelForCausalLM.from_pretrained(saved_model("gpt2"))
    stock.config.save_pretrained("old")
    torch.save(stock.transformer.state_dict(), "old/pytorch_model.bin")
    assert_identical(loaded(pretrained_model_name_or_path="old").state_dict(), stock.state_dict())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_random_weights_are_drawn_as_stock_transformers_draws_them(architecture):
    settings = ARCHITECTURES[architecture] | {"hidden_size": 64}
    ours = loaded(config={"model_type": architecture, **settings})
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    for (name, value), expected in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert value.std().item() == pytest.approx(expected.std().item(), rel=0.2), name
        assert value.mean().item() == pytest.approx(expected.mean().item(), abs=0.01), name


def test_random_weights_follow_the_seed_and_can_take_a_saved_models_shape(saved_model):
    first, again, other = (loaded(seed=seed, config=str(saved_model())) for seed in (0, 0, 1))
    assert_identical(first.state_dict(), again.state_dict())
    ups = [model.model.layers[index].mlp.up_proj.weight for model, index in ((first, 0), (first, 1), (other, 0))]
    assert not torch.equal(ups[0], ups[1]) and not torch.equal(ups[0], ups[2])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lack 1 of its weights: model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"is \[3\] and not \[32\]"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(259, 32)}), "tie_word_embeddings: false"),
    ],
)
def test_files_that_do_not_fit_the_model_are_refused(train, copy, edit, cause):
    tensors = {name: value.clone() for name, value in load_file(copy / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(RecipeError, match=cause):
        train(model__pretrained_model_name_or_path=copy)


@pytest.mark.parametrize(("size", "cause"), [(-1, "is cut short"), (20, "not a readable safetensors file")])
def test_a_damaged_weight_file_is_refused(train, copy, size, cause):
    (copy / "model.safetensors").write_bytes((copy / "model.safetensors").read_bytes()[:size])
    with pytest.raises(RecipeError, match=cause):
        train(model__pretrained_model_name_or_path=copy)


def test_weights_that_the_model_has_no_use_for_are_named(train, caplog):
    train(model__config__num_hidden_layers=3)
    assert "has no use for these tensors in its files: model.layers.3" in caplog.text


def test_a_misspelt_config_setting_is_refused(train):
    with pytest.raises(RecipeError, match="Did you mean attention_dropout"):
        train(model__config__atention_dropout=0.1)
    with pytest.raises(RecipeError, match="Did you mean hidden_size"):
        load_recipe("smoke/full", {"model.config.hiden_size": 8})


def test_a_models_own_code_runs_only_when_trusted(train, copy, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (copy / "own.py").write_text(
        "from pathlib import Path\nfrom transformers import LlamaConfig, LlamaForCausalLM\nPath('ran').touch()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"},
    }
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | own))
    with pytest.raises(RecipeError, match="set trust_remote_code: true"):
        train(model__pretrained_model_name_or_path=copy)
    assert not Path("ran").exists()
    trusted = train(model__pretrained_model_name_or_path=copy, model__trust_remote_code=True)
    assert Path("ran").exists()
    assert_identical(trusted.weights, train().weights)


def test_the_tokenizer_is_the_models_unless_it_has_none(train, copy, tokenizer):
    with pytest.raises(RecipeError, match="dataset needs a tokenizer"):
        train(model__pretrained_model_name_or_path=copy, tokenizer=None)
    tokenizer.save_pretrained(copy)
    assert_identical(train(model__pretrained_model_name_or_path=copy, tokenizer=None).weights, train().weights)


def test_a_token_or_a_length_beyond_the_model_is_refused(train):
    with pytest.raises(RecipeError, match="has token 259, but the model knows only 259"):
        train(dataset={"_target_": "tests.parts.Rows", "rows": [[1, 259]]})
    # The last token is only a target, so 1,025 still fit.
    with pytest.raises(RecipeError, match="Set max_length: 1024"):
        train("gpt2", dataset={"_target_": "tests.parts.Rows", "rows": [[1] * 1026]})


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_examples_are_padded_only_for_a_model_that_would_leak(train, caplog, architecture):
    train(architecture, step_scheduler__max_steps=1)
    assert ("padded instead" in caplog.text) == (architecture == "bloom")


def test_a_model_that_takes_positions_and_still_leaks_is_found_out(train, caplog):
    packed = train(transforms__leak={"_target_": Leak}, step_scheduler__local_batch_size=4)
    assert "padded instead" in caplog.text
    alone = train(transforms__leak={"_target_": Leak}, step_scheduler__local_batch_size=1)
    torch.testing.assert_close(packed.gradients[0], alone.gradients[0], rtol=0, atol=1e-6)


class Leak:
    """Adds a trace of each position to the next, as a short convolution does."""

    stage = 2

    def apply(self, model):
        def mix(module, args, output):
            return output + 1e-6 * torch.nn.functional.pad(output, (0, 0, 1, -1))

        model.model.norm.register_forward_hook(mix)
        return model

    def after_load(self, model): ...


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("q_proj", True),
        ("layers.1", False),
        ("layers.1?", True),
        ("*.q_proj", True),
        ("proj", False),
        ("q_proj.weight", True),
    ],
)
def test_a_pattern_covers_whole_parts_of_the_unwrapped_name(pattern, expected):
    assert matches(pattern, "model.layers.10.self_attn.q_proj.base_layer.weight") is expected


def test_frozen_parameters_keep_their_values_through_a_tie(train, saved_model):
    ours = train(transforms__freeze__patterns=["lm_head", "layers.0"])
    before, after = (
        AutoModelForCausalLM.from_pretrained(at).state_dict() for at in (saved_model(), ours.folder / "model")
    )
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if ".0." in name} | {"lm_head.weight", "model.embed_tokens.weight"}


@pytest.mark.parametrize(("pattern", "cause"), [("embed_token", "Did you mean embed_tokens"), ("*", "no trainable")])
def test_freezing_nothing_or_everything_is_refused(train, pattern, cause):
    with pytest.raises(RecipeError, match=cause):
        train(transforms__freeze__patterns=[pattern])


class CountCalls(Callback):
    def on_start(self, run):
        run.calls = []
        run.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: run.calls.append(1))


def test_activation_checkpointing_runs_each_block_twice(train):
    settings = {"callbacks__count": {"_target_": CountCalls}, "step_scheduler__local_batch_size": 1}
    assert len(train(**settings).run.calls) == 11
    assert len(train(**settings, activation_checkpointing=True).run.calls) == 22


def test_building_a_model_reserves_no_memory_for_its_weights():
    """Its embedding alone would be 16 TB, which the system refuses to promise."""
    shape = {"model_type": "llama", "vocab_size": 2**30, "num_hidden_layers": 1}
    model = CausalLM(choose_mesh("cpu", "fp32"), seed=0, config=shape).module
    assert model.lm_head.weight.is_meta and not model.model.rotary_emb.inv_freq.is_meta
