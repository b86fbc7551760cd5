"""Classifiers, against stock transformers and peft on one example at a time."""

import json
from collections import Counter
from pathlib import Path

import peft
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSequenceClassification

from recipe_components.checkpoint import export_checkpoint
from recipe_components.classification import Classification, LabelledDataset
from recipe_engine import Callback, RecipeError
from tests.helpers import assert_identical, assert_same_run, gradients_of, read_jsonl, write_jsonl
from tests.quantized import quantize, save_tiny
from tests.scaled_rope import scaled_rope_model

HERE = "recipe_components.classification"
LABELS = ["cold", "hot", "mild"]
ROWS = [{"text": "It is " + "very " * n + LABELS[n * n % 5 % 3], "label": LABELS[n % 3]} for n in range(7)]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """As encoders are published: with no head that classifies, and no pooler."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
    folder = tmp_path_factory.mktemp("bert")
    config = AutoConfig.for_model("bert", num_attention_heads=4, **sizes, **still)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(params=["encoder", "decoder"])
def base(request, encoder, saved_model):
    return encoder if request.param == "encoder" else saved_model()


@pytest.fixture
def classify(train, encoder):
    def run(base=encoder, rows=ROWS, **overrides):
        data = {"_target_": f"{HERE}.LabelledDataset", "path": str(write_jsonl(Path("rows.jsonl"), rows).resolve())}
        model = {"_target_": f"{HERE}.SequenceClassifier", "pretrained_model_name_or_path": str(base)}
        objective = {"_target_": f"{HERE}.Classification"}
        return train(
            **{"model": model, "dataset": data, "validation_dataset": data, "objective": objective} | overrides
        )

    return run


def loss_and_choices(model, tokenizer, rows):
    logits = torch.cat([model(input_ids=torch.tensor([tokenizer.encode(row["text"])])).logits for row in rows])
    return F.cross_entropy(logits, torch.tensor([LABELS.index(row["label"]) for row in rows])), logits.argmax(
        1
    ).tolist()


def test_the_gradients_are_those_of_a_plain_loop(classify, base, tokenizer):
    trained = classify(base)
    stock = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    stock.load_state_dict(
        {name: trained.initial[name] for name in trained.initial if "layer" not in name}, strict=False
    )
    loss_and_choices(stock, tokenizer, ROWS[:4])[0].backward()
    torch.testing.assert_close(trained.gradients[0], gradients_of(stock), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("more", [{}, {"swap": True, "activation_checkpointing": True}], ids=["resident", "swapped"])
@pytest.mark.parametrize("model_type", ["llama", "phi3", "gemma3_text"])
def test_each_text_gets_the_rope_scaling_of_its_own_length(classify, tokenizer, model_type, more):
    scaled_rope_model(model_type).save_pretrained(base := Path("base").absolute())
    rows = [ROWS[6], ROWS[1], ROWS[0], ROWS[2]]  # Long beside short, and then shorter ones after the long one.
    trained, expected = classify(base, rows, **more), Counter()
    for row in rows:
        stock = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
        stock.score.weight.data = trained.initial["score.weight"]
        (loss_and_choices(stock, tokenizer, [row])[0] / len(rows)).backward()
        expected.update(gradients_of(stock))
    torch.testing.assert_close(trained.gradients[0], dict(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("how", ["whole", "adapter", "merged"])
def test_stock_libraries_give_the_scores_that_were_logged(classify, base, tokenizer, how):
    trained = classify(base, peft=None if how == "whole" else {"rank": 2})
    folder = trained.folder / "model"
    if how == "merged":
        export_checkpoint(trained.folder, folder := Path("merged"), merge=True)
    assert json.loads((folder / "labels.json").read_text()) == LABELS
    if how == "adapter":
        stock = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, id2label=dict(enumerate(LABELS)))
    else:
        stock = AutoModelForSequenceClassification.from_pretrained(folder)
        assert list(stock.config.id2label.values()) == LABELS
    loss, choices = loss_and_choices(stock, tokenizer, ROWS)
    right = sum(LABELS[choice] == row["label"] for choice, row in zip(choices, ROWS, strict=True))
    assert trained.validation[-1]["val_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert trained.validation[-1]["val_accuracy"] == pytest.approx(right / 7)
    heads = [name for name in trained.weights if "classifier" in name or "score" in name]
    assert heads
    assert not any(torch.equal(trained.weights[name], trained.initial[name]) for name in heads)


def test_f1_is_the_mean_over_the_labels_that_occur():
    model = AutoModelForSequenceClassification.from_config(
        AutoConfig.for_model("bert", num_labels=4, hidden_size=4, num_attention_heads=1, num_hidden_layers=1)
    )
    objective, predicted = Classification(model.eval()), torch.tensor([0, 0, 1, 1, 1, 0])
    output = type("Output", (), {"logits": F.one_hot(predicted, 4)})
    _, sums = objective.loss(output, {"label": torch.tensor([0, 0, 0, 1, 1, 2]), "num_tokens": 6})
    assert objective.from_means(sums)["val_f1"] == pytest.approx((2 / 3 + 4 / 5 + 0) / 3)


def test_a_trained_head_is_kept_for_the_same_labels_only(classify):
    first = classify()
    same = classify(first.folder / "model")
    other = classify(first.folder / "model", [row | {"label": row["label"] + "!"} for row in ROWS])
    assert_identical(same.initial, first.weights)
    assert not torch.equal(other.initial["classifier.weight"], first.weights["classifier.weight"])


def test_a_head_for_the_same_labels_in_another_order_is_not_dropped_in_silence(classify, caplog):
    first = classify(dataset__labels=LABELS[::-1])
    classify(first.folder / "model")
    assert 'set dataset.labels to ["mild", "hot", "cold"]' in caplog.text


def test_an_adapter_to_start_from_must_hold_the_head_for_these_labels(classify, train, saved_model):
    first, headless = classify(peft=True), train(peft=True)
    again = classify(peft__adapter_path=first.folder / "model")
    assert again.validation[0]["val_loss"] == pytest.approx(first.validation[-1]["val_loss"])
    with pytest.raises(RecipeError, match="trained for other labels"):
        classify(peft__adapter_path=first.folder / "model", dataset__labels=LABELS[::-1])
    with pytest.raises(RecipeError, match="holds no score"):
        classify(saved_model(), peft__adapter_path=headless.folder / "model")


def test_the_pretrained_part_of_a_head_is_kept(classify):
    sizes = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
    published = AutoModelForMaskedLM.from_config(AutoConfig.for_model("modernbert", num_attention_heads=4, **sizes))
    published.save_pretrained("modern")
    assert torch.equal(classify(Path("modern").resolve()).initial["head.dense.weight"], published.head.dense.weight)


def test_a_model_that_classifies_from_the_last_position_is_refused(classify):
    config = {"model_type": "xlnet", "vocab_size": 259, "d_model": 16, "n_head": 2, "n_layer": 1}
    with pytest.raises(RecipeError, match="would classify from padding"):
        classify(model__pretrained_model_name_or_path=None, model__config=config)


def test_a_swapped_and_resumed_run_is_the_same(classify):
    settings = {"peft": {"rank": 2, "dropout": 0.1}, "dataloader__shuffle": True}
    classify(output_dir="broken", swap=True, step_scheduler__max_steps_this_run=1, **settings)
    resumed, unbroken = classify(output_dir="broken", swap=True, **settings), classify(swap=True, **settings)
    assert_same_run(resumed, unbroken)
    assert_identical(resumed.weights, classify(**settings).weights)


class ExportsMidway(Callback):
    def before_step(self, run):
        if run.step == 2:
            export_checkpoint(run.output_dir, "midway")


def test_a_run_that_has_not_ended_exports_with_its_labels(classify):
    midway = {"_target_": f"{__name__}.ExportsMidway"}
    classify(callbacks__midway=midway, validation_dataset=None, step_scheduler__ckpt_every_steps=1)
    assert json.loads(Path("midway/labels.json").read_text()) == LABELS


@pytest.mark.parametrize(
    ("cells", "given", "names", "numbers"),
    [
        (["10", "2", "-1", "2.0"], None, ["-1", "2", "10"], [2, 1, 0, 1]),
        (["b", " a", "b"], None, ["a", "b"], [1, 0, 1]),
        (["1", "no", "0", "yes"], ["yes", "no"], ["yes", "no"], [1, 1, 0, 0]),
    ],
)
def test_labels_are_names_or_numbers(tokenizer, cells, given, names, numbers):
    Path("rows.csv").write_text("Text,Label\n" + "".join(f"some words,{cell}\n" for cell in cells))
    data = LabelledDataset(tokenizer, Path("rows.csv"), labels=given)
    assert (data.labels, [example["label"] for example in data.examples]) == (names, numbers)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a", "label": "hoot"}, "other.jsonl:2.*hoot is not one of the training data's. Did you mean .?hot"),
        ({"text": "a", "label": 0.5}, "other.jsonl:2.*a score and not a class"),
        ({"text": " ", "label": "hot"}, "other.jsonl:2.*the text is empty"),
        ({"text": "a"}, "other.jsonl:2.*label"),
    ],
)
def test_a_bad_row_is_named(classify, row, cause):
    with pytest.raises(RecipeError, match=cause):
        classify(validation_dataset__path=write_jsonl(Path("other.jsonl"), [ROWS[0], row]).resolve())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"objective": {"_target_": "recipe_components.objectives.NextToken"}}, "set objective._target_"),
        ({"distributed__cp_size": 2}, "cp_size"),
        ({"rows": [ROWS[0]] * 4}, "two or more labels"),
        ({"rows": [*ROWS, {"text": "a" * 600, "label": "hot"}]}, "Set dataset.max_length"),
    ],
)
def test_what_cannot_be_classified_is_refused(classify, settings, cause):
    with pytest.raises(RecipeError, match=cause):
        classify(**settings)


def test_a_number_is_no_place_among_names_that_are_other_numbers(tokenizer):
    Path("rows.csv").write_text("text,label\na,1\nb,0\n")
    with pytest.raises(RecipeError, match=r"rows\.csv:3.*the label 0 is not one"):
        LabelledDataset(tokenizer, Path("rows.csv"), labels=["1", "2", "3"])


def test_labels_that_look_alike_are_warned_of(tokenizer):
    Path("rows.csv").write_text("text,label\na,Café\nb,café.\nc,tea\nd,-1\ne,1\n", encoding="cp1252")
    data = LabelledDataset(tokenizer, Path("rows.csv"), encoding="cp1252")
    (warning,) = data.warnings
    assert len(data.labels) == 5 and r"'Caf\xe9' and 'caf\xe9.'" in warning


def test_a_table_with_other_columns_names_the_options_for_them(tokenizer):
    Path("rows.csv").write_text("review,stars\na,1\nb,2\n")
    with pytest.raises(RecipeError, match=r"It has review, stars\. It needs text and label.*text_field"):
        LabelledDataset(tokenizer, Path("rows.csv"))


@pytest.mark.parametrize("kind", ["gemma3", "gguf_q8_0"])
def test_an_adapter_on_a_wrapper_or_a_gguf_file_loads_in_the_stock_libraries(classify, cli, tmp_path, kind):
    if kind == "gemma3":
        tiny_models.save_tiny(kind, base := tmp_path / "base")
    else:
        base = quantize(save_tiny(kind, tmp_path / "plain"), kind, tmp_path / "base")
    ours = classify(base, peft=True, step_scheduler__max_steps=1)
    assert (result := cli("verify", ours.folder, ours.folder / "model")).status == 0, result.out
    assert "ok        behaviour" in result.out


@pytest.mark.parametrize("adapter", [None, {"rank": 2}])
def test_a_classifier_is_evaluated_and_labels_a_file(classify, base, tokenizer, cli, adapter):
    run = classify(base, evaluators={"task": {}}, peft=adapter)
    export_checkpoint(run.folder, "whole", merge=bool(adapter))
    picks = loss_and_choices(AutoModelForSequenceClassification.from_pretrained("whole"), tokenizer, ROWS)[1]
    expected = {name: run.validation[-1][f"val_{name}"] for name in ("accuracy", "f1")}
    outcome = json.loads(cli("eval", run.folder, "--json", "--base").out)
    assert outcome["metrics"] == pytest.approx(expected) == run.summary["evaluations"]["task"]["metrics"]
    assert outcome["base"]["metrics"]["accuracy"] == pytest.approx(run.validation[0]["val_accuracy"])
    Path("texts.txt").write_text("\n".join(row["text"] for row in ROWS * 2))
    assert cli("generate", "whole", "--data", "texts.txt", "--to", "out.jsonl").status == 0
    assert [row["completion"] for row in read_jsonl("out.jsonl")] == [LABELS[pick] for pick in picks * 2]
    assert run.summary["leaks"] == {"validation_dataset": {"prompts": 7, "in_training": 7}}
