"""The three primitives, against the stock model on one example at a time."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from recipe_components.building import BuiltModel, build_model
from recipe_components.lm import GenerationSettings, LanguageModel, chunked_loss, packed
from recipe_components.models import GPTModule
from recipe_components.objectives import NextToken
from recipe_engine import Purpose, RecipeError, load_recipe
from tests.helpers import assert_identical, gradients_of
from tests.parts import pad_batch

ARCHITECTURES = ["llama", "gemma2", "gpt2", "bloom", "lfm2"]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(chunked_loss, "tiling_on", lambda device: chunked_loss.Tiling(rows=100, logits=259 * 30))


@pytest.fixture
def models(saved_model):
    """Two copies of a model: ours, and the stock one."""
    return lambda name: [
        AutoModelForCausalLM.from_pretrained(saved_model(name), attn_implementation=kind) for kind in (None, "eager")
    ]


@pytest.fixture(params=[packed, pad_batch])
def batch(request, examples):
    return request.param([{"input_ids": input_ids[0], "labels": labels[0]} for input_ids, labels in examples])


def stock_logprobs(model, examples):
    found = []
    for input_ids, labels in examples:
        each = model(input_ids).logits[0, :-1].log_softmax(1).gather(1, input_ids[0, 1:, None])[:, 0]
        found.append(each[labels[0, 1:] != -100])
    return found


def assert_same_values_and_gradients(ours, model, expected, stock):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    for values in (ours, expected):  # Each token gets a weight of its own.
        sum((number + 1) * own.sin().mean() for number, own in enumerate(values)).backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(stock), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("is_chunked", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_token_logprobs_and_their_gradients_are_the_stock_models(models, examples, batch, architecture, is_chunked):
    model, stock = models(architecture)
    ours = LanguageModel(model, chunked_logits=is_chunked).token_logprobs(batch)
    assert_same_values_and_gradients(ours, model, stock_logprobs(stock, examples), stock)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_hidden_states_and_their_gradients_are_the_stock_models(models, examples, batch, architecture):
    model, stock = models(architecture)
    expected = [stock.base_model(input_ids).last_hidden_state[0] for input_ids, _ in examples]
    assert_same_values_and_gradients(LanguageModel(model).hidden_states(batch), model, expected, stock)


def test_no_tensor_has_all_the_logits_and_a_second_object_on_one_model_works(models, examples, batch):
    model, stock = models("llama")
    LanguageModel(model).token_logprobs(batch)
    lm, saved = LanguageModel(model), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda own: own):
        ours = lm.token_logprobs(batch)
    assert saved and not any(shape[-1:] == (259,) for shape in saved)
    torch.testing.assert_close(ours, stock_logprobs(stock, examples), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model(examples[0][0]).logits, stock(examples[0][0]).logits)


def test_with_the_adapter_off_they_are_the_bases_and_nothing_is_left_changed(train, saved_model, examples, batch):
    ours = train("qwen3", peft={"modules_to_save": ["lm_head"]}, swap=True)
    model, lm = ours.run.model, ours.run.objective.lm
    is_trained = [parameter.requires_grad for parameter in model.parameters()]
    with torch.no_grad():
        with BuiltModel.of(model).adapter(None):
            without = lm.token_logprobs(batch)
            assert [parameter.requires_grad for parameter in model.parameters()] == is_trained
        base = AutoModelForCausalLM.from_pretrained(saved_model("qwen3"))
        close = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}
        torch.testing.assert_close(without, stock_logprobs(base, examples), **close)
        adapted = PeftModel.from_pretrained(base, ours.folder / "model")
        torch.testing.assert_close(lm.token_logprobs(batch), stock_logprobs(adapted, examples), **close)


def test_a_model_with_no_adapter_or_no_head_says_so(batch):
    with pytest.raises(RecipeError, match="no adapter to turn off"):
        BuiltModel.of(GPTModule(259, 8, 1, 2)).adapter(None)
    with pytest.raises(RecipeError, match="Embedding names no head"):
        LanguageModel(torch.nn.Embedding(259, 259)).hidden_states(batch)


@pytest.mark.parametrize("swap", [None, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_batched_greedy_replies_are_those_of_stock_generate_on_each_prompt(recipe, saved_model, architecture, swap):
    stock = AutoModelForCausalLM.from_pretrained(saved_model(architecture))
    prompts = [[5 + 7 * place * length % 200 for place in range(length)] for length in (9, 3, 21, 9, 4)]

    def alone(prompt, stops):
        tokens = stock.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False, eos_token_id=stops)
        return tokens[0, len(prompt) :].tolist()

    stops = [2, alone(prompts[1], [2])[1]]
    settings = {"model.pretrained_model_name_or_path": saved_model(architecture), "swap": swap}
    with build_model(load_recipe(recipe, settings), Purpose.INFER) as built:
        lm, calls = LanguageModel(built.module), []
        built.module.register_forward_pre_hook(lambda *_: calls.append(1))
        ours = lm.generate(prompts, GenerationSettings(6, stop_tokens=stops, batch_size=3))
    expected = [alone(prompt, stops) for prompt in prompts]
    assert ours == [(tokens, tokens[-1] not in stops) for tokens in expected]
    assert {own.is_cut for own in ours} == {True, False} and len(calls) < sum(map(len, expected))


class GeneratesInItsLoss(NextToken):
    def loss(self, output, target):
        self.lm.generate([[5, 6, 7]], GenerationSettings(2))
        return super().loss(output, target)


def test_a_call_between_the_two_passes_does_not_disturb_recomputation(train):
    ours = train(objective={"_target_": GeneratesInItsLoss}, activation_checkpointing=True)
    assert_identical(ours.gradients, train().gradients)


def test_one_pass_gives_the_logprobs_and_the_states_that_predict_them(models, examples, batch):
    model, stock = models("llama")
    lm = LanguageModel(model)
    inputs, reading = lm.request_logprobs(batch)
    expected = [stock.model(tokens).last_hidden_state[0, :-1][labels[0, 1:] != -100] for tokens, labels in examples]
    assert_same_values_and_gradients(lm.states_by_example(model(**inputs), reading), model, expected, stock)
