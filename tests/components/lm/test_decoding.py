"""Batched generation, against stock `generate` on each prompt alone."""

import itertools
from collections import Counter, defaultdict
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from recipe_components.building import BuiltModel, build_model
from recipe_components.data.examples import BadRow
from recipe_components.lm import GenerationSettings, LanguageModel
from recipe_components.lm.decoding import admission, calling, cpu_kernels, kv_cache
from recipe_components.lm.decoding.sampling import Sampler
from recipe_components.lm.generation import Task, completions, generate
from recipe_components.swap.window import Window
from recipe_engine import Callback, Mesh, Purpose, load_recipe
from tests import vision
from tests.helpers import ARCHITECTURES, assert_identical
from tests.hybrids import HYBRIDS, tiny_model

CPU = Mesh(torch.device("cpu"), "fp32")


def text(length, seed):
    return torch.randint(3, 259, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


# Longer than any window of the tiny models.
SYSTEM = text(26, 0)
PROMPTS = [SYSTEM + text(4, 1), text(1, 2), SYSTEM + text(9, 3), text(6, 4), SYSTEM + text(4, 1), SYSTEM + text(19, 5)]
# The number of tokens after which each is told to end. The last is cut off.
ENDS, MOST = [2, 7, 4, 1, 5, 9], 8


def tasks(prompts=PROMPTS, ends=ENDS):
    pairs = enumerate(zip(prompts, ends, strict=True))
    return [Task(prompt, 10 + at, lambda tokens, end=end: len(tokens) == end) for at, (prompt, end) in pairs]


def replies(model, given=None, **settings):
    settings = GenerationSettings(**{"max_new_tokens": MOST, "batch_size": 3} | settings)
    return [completion for _, completion in sorted(completions(model, CPU, given or tasks(), settings))]


def alone(model, prompt, count, seed=0, **options):
    """Return stock's new tokens and their logits."""
    inputs = prompt if isinstance(prompt, dict) else {"input_ids": torch.tensor([prompt])}
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | options
    torch.manual_seed(seed)
    output = model.generate(**inputs, max_new_tokens=count, **options)
    return output.sequences[0, inputs["input_ids"].shape[1] :].tolist(), torch.cat(output.logits)


@pytest.fixture
def logits_by_row(monkeypatch):
    """A tiny model's choice of token would hide a small error."""
    seen, usual = defaultdict(list), Sampler.choose

    def choose(self, rows, logits):
        for row, own in zip(rows, logits, strict=True):
            seen[row.number].append(own.clone())
        return usual(self, rows, logits)

    monkeypatch.setattr(Sampler, "choose", choose)
    return seen


@pytest.fixture(scope="module")
def folder_of(saved_model, tmp_path_factory):
    folders = {}

    def find(architecture):
        if architecture in HYBRIDS and architecture not in folders:
            folders[architecture] = tmp_path_factory.mktemp(architecture)
            tiny_model(architecture, HYBRIDS[architecture]).save_pretrained(folders[architecture])
        return folders.get(architecture) or saved_model(architecture)

    return find


@pytest.fixture
def stock(folder_of):
    def load(architecture="llama", **config):
        model = AutoModelForCausalLM.from_pretrained(folder_of(architecture))
        model.generation_config.update(**{"eos_token_id": None} | config)
        return model

    return load


@pytest.fixture
def built(recipe, folder_of):
    def build(architecture="llama", **overrides):
        settings = {"model.pretrained_model_name_or_path": folder_of(architecture), "device": "cpu"} | overrides
        model = build_model(load_recipe(recipe, settings), Purpose.INFER)
        model.module.generation_config.eos_token_id = None
        return model

    return build


def shapes_of_calls(model):
    """Note the shape of each call's tokens, from after the model's trial."""
    generate(model, CPU, [[5], [6]], GenerationSettings(1))
    shapes = []
    model.register_forward_pre_hook(lambda _, args, own: shapes.append(own["input_ids"].shape), with_kwargs=True)
    return shapes


ATTENDING = ["llama", "mistral", "gemma2", "gpt2", "bloom", "gpt_oss", "llama4_text", "deepseek_v3"]


@pytest.mark.parametrize("architecture", [*ATTENDING, "lfm2", "qwen3_next", "falcon_h1", "zamba", "mamba"])
def test_rows_that_join_and_leave_get_the_replies_of_stock_generate_with_and_without_swap(
    built, stock, logits_by_row, monkeypatch, architecture
):
    monkeypatch.setattr(kv_cache, "SPARE_TOKENS", 2)
    model = stock(architecture)
    expected = [alone(model, prompt, min(end, MOST)) for prompt, end in zip(PROMPTS, ENDS, strict=True)]
    for swap in (None, True):
        with built(architecture, swap=swap) as ours:
            shapes = shapes_of_calls(ours.module)
            logits_by_row.clear()
            assert replies(ours.module) == [(own[0], end > MOST) for own, end in zip(expected, ENDS, strict=True)]
        for number, (_, logits) in enumerate(expected):
            torch.testing.assert_close(torch.stack(logits_by_row[number]), logits, rtol=1e-4, atol=1e-5)
        # Each row takes the place of a finished one at once. In static batches they would take 7 and 8 steps.
        assert [rows for rows, width in shapes if width == 1] == [3] * 7 + [2, 1, 1, 1, 1]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_next"])
def test_a_shared_system_prompt_is_computed_once_and_a_repeated_prompt_too(stock, architecture):
    model, questions = stock(architecture), [text(30, seed) for seed in range(1, 6)]
    shapes, prompts = shapes_of_calls(model), [SYSTEM + question for question in [*questions, questions[-1]]]
    ours = replies(model, [Task(prompt) for prompt in prompts], batch_size=2, max_new_tokens=2)
    assert sum(shape.numel() for shape in shapes) == len(SYSTEM) + 5 * 29 + 6 * 2
    assert [own.tokens for own in ours] == [alone(model, prompt, 2)[0] for prompt in prompts]


def test_one_read_of_a_block_serves_all_new_prompts_and_one_each_step(built, monkeypatch):
    reads, usual = Counter(), Window._request

    def request(self, index):
        reads[index] += self.slot_of[index].block != index
        usual(self, index)

    with built("qwen3_next", **{"swap.prefetch": 0}) as ours:
        shapes = shapes_of_calls(ours.module)
        monkeypatch.setattr(Window, "_request", request)
        generate(ours.module, CPU, [text(length, length) for length in (5, 9, 14, 30)], GenerationSettings(3))
    assert len(shapes) == 4 + 3 and reads == {0: 1 + 3, 1: 1 + 3}


PROCESSORS = {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "begin_suppress_tokens": list(range(100))}
PROCESSORS |= {"suppress_tokens": list(range(200, 259)), "min_length": 30, "eos_token_id": list(range(100, 150))}


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("architecture", ["llama", "minimax"], ids=["continuous", "static"])
@pytest.mark.parametrize("config", [{}, PROCESSORS | {"top_k": 9, "top_p": 0.9, "do_sample": True}], ids=["", "config"])
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_each_row_is_chosen_or_drawn_as_stock_does_alone_with_its_seed(stock, architecture, config, temperature):
    model, given = stock(architecture, **config), tasks(ends=[0] * 6)
    options = {"do_sample": True, "temperature": temperature} if temperature else {}
    expected = [alone(model, prompt, MOST, seed, **options)[0] for prompt, seed, _ in given]
    state = torch.get_rng_state()
    assert [own.tokens for own in replies(model, given, temperature=temperature)] == expected
    assert torch.equal(torch.get_rng_state(), state)


def test_a_seed_fixes_each_prompts_draws_and_the_processors_can_be_left_out(stock):
    model = stock(top_k=1, do_sample=True)

    def drawn(**settings):
        return LanguageModel(model).generate([SYSTEM] * 3, GenerationSettings(4, 2.0, **settings))

    first = drawn(seed=1, logits_processors=False)
    assert first == drawn(seed=1, logits_processors=False, batch_size=1) != drawn(seed=2, logits_processors=False)
    assert len({tuple(own.tokens) for own in first}) == 3 and len({tuple(own.tokens) for own in drawn(seed=1)}) == 1
    assert drawn(logits_processors=False) != drawn(logits_processors=False)
    (ours,) = replies(model, [Task(SYSTEM, 7)], temperature=2.0, logits_processors=False)
    assert ours.tokens == alone(model, SYSTEM, MOST, 7, do_sample=True, temperature=2.0, top_k=0)[0]


@pytest.mark.parametrize("architecture", ["idefics3", "gemma3"])
def test_rows_with_images_get_the_replies_of_stock_generate(seeing, logits_by_row, architecture):
    folder = seeing(architecture)["model.pretrained_model_name_or_path"]
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    model.generation_config.eos_token_id = None
    prompts = [vision.stock_inputs(processor, number) for number in (0, 4, 2, 3)]
    prompts = [{name: item for name, item in own.items() if name != "labels"} for own in prompts]
    shapes = shapes_of_calls(model)
    logits_by_row.clear()
    ours = replies(model, [Task(own) for own in prompts], batch_size=4, max_new_tokens=3)
    # Gemma 3 gives each token a type, which only `generate` knows how to go on with.
    assert shapes[-1] == ((4, 1) if architecture == "idefics3" else (1, 1))
    for number, (tokens, logits) in enumerate(alone(model, own, 3) for own in prompts):
        assert ours[number].tokens == tokens
        torch.testing.assert_close(torch.stack(logits_by_row[number]), logits, rtol=1e-4, atol=1e-5)


needs_kernels = pytest.mark.skipif(not cpu_kernels.DECODING.suits(CPU.device, CPU.dtype), reason="no AVX2 or compiler")


@needs_kernels
@pytest.mark.parametrize(("rows", "outputs", "width"), [(2, 1, 3), (9, 7, 1025), (16, 50, 64), (41, 13, 2100)])
def test_the_cpu_kernel_multiplies_as_torch_does_on_any_number_of_threads(monkeypatch, rows, outputs, width):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    layer, inputs = torch.nn.Linear(width, outputs).requires_grad_(False), torch.randn(width, 1, rows).permute(2, 1, 0)
    torch.testing.assert_close(cpu_kernels.linear(inputs, layer.weight, layer.bias), layer(inputs))


@needs_kernels
@pytest.mark.parametrize(("swap", "key_heads"), [(None, 2), (True, 4)])
def test_the_cpu_kernels_give_the_logits_of_stock(built, logits_by_row, monkeypatch, tmp_path, swap, key_heads):
    settings = ARCHITECTURES["mistral"] | {"head_dim": 64, "num_key_value_heads": key_heads, "eos_token_id": None}
    tiny_model("mistral", settings).bfloat16().save_pretrained(tmp_path)
    model, spy = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), Mock(wraps=cpu_kernels._library())
    monkeypatch.setattr(calling, "FEWEST_WEIGHTS_FOR_KERNELS", 0)
    with built(**{"model.pretrained_model_name_or_path": tmp_path, "swap": swap}) as ours:
        shapes = shapes_of_calls(ours.module)
        logits_by_row.clear()
        monkeypatch.setattr(cpu_kernels, "_library", lambda: spy)
        replies(ours.module)
    assert spy.attend.call_count == 4 * sum(width == 1 for _, width in shapes)
    assert spy.linear.call_count >= 4 * 7 * shapes.count((3, 1)) > 0
    for number, (prompt, end) in enumerate(zip(PROMPTS, ENDS, strict=True)):
        expected = alone(model, prompt, min(end, MOST))[1]
        torch.testing.assert_close(torch.stack(logits_by_row[number]), expected, rtol=1e-4, atol=1e-5)


def test_a_model_that_fails_the_trial_gets_static_batches_without_padding(stock, caplog):
    model, plain = stock(), stock()
    model.model.register_forward_pre_hook(lambda _, args, own: (args, own | {"attention_mask": None}), with_kwargs=True)
    with caplog.at_level("INFO"):
        ours = replies(model, tasks(ends=[0] * 6))
    assert [own.tokens for own in ours] == [alone(plain, prompt, MOST)[0] for prompt in PROMPTS]
    assert "waits for its longest reply, because rows that join it get other logits" in caplog.text


def test_tasks_are_read_a_bounded_way_ahead_and_the_caller_runs_outside_generation(stock):
    model, read, states = stock().train(), [], set()

    def endless():
        for number in itertools.count():
            read.append(number)
            states.add((model.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
            yield Task(text(3 + number % 5, number))

    found = completions(model, Mesh(CPU.device, "bf16"), endless(), GenerationSettings(2, batch_size=4))
    for count, (number, _) in zip(range(12), found, strict=False):
        states.add((model.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        assert number == count and len(read) <= count + 4 + 8
    found.close()
    assert states == {(True, True, False)}


@pytest.mark.parametrize(("bad", "cause"), [([], "has no tokens"), ([5] * 1024, "only 1,024 positions")])
def test_a_bad_prompt_is_refused_once_those_before_it_have_their_replies(stock, bad, cause):
    done = []
    with pytest.raises(BadRow, match=cause):
        for number, _ in completions(stock("gpt2"), CPU, map(Task, [[5], [6, 7], bad, [8]]), GenerationSettings(2)):
            done.append(number)
    assert done == [0, 1]


@pytest.mark.parametrize("architecture", ["llama", "minimax"], ids=["continuous", "static"])
def test_when_memory_runs_out_fewer_rows_go_on_to_the_same_replies(stock, caplog, architecture):
    model, given, calls = stock(architecture), tasks([text(5, seed) for seed in range(6)]), itertools.count()
    expected, most = replies(model, given, temperature=1.0), [2]

    def run_out(module, args, output):
        if next(calls) > 2 and len(args[0]) > most[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.model.layers[1].register_forward_hook(run_out)
    assert replies(model, given, temperature=1.0, batch_size=6) == expected
    assert "memory ran out" in caplog.text
    most[0] = 0
    with pytest.raises(torch.OutOfMemoryError):
        replies(model, given)


@pytest.mark.parametrize("limit", ["machine", "budget"])
def test_only_so_many_rows_go_together_as_their_cache_has_room(built, monkeypatch, limit):
    # A row has 4 layers with 2 heads of 8 keys and 8 values, for 7 tokens and those to spare, and 259 logits.
    free = 2 * int(2.5 * (4 * 2 * 16 * 4 * (7 + kv_cache.SPARE_TOKENS) + 16 * 259))
    with built(**{"swap.memory": "64GiB"}) as ours:
        shapes = shapes_of_calls(ours.module)
        if limit == "machine":
            monkeypatch.setattr(admission, "untaken_bytes", lambda mesh: free)
        else:
            monkeypatch.setattr("recipe_components.swap.layer_swap.bytes_in_use", lambda device: 2**36 - free)
        generate(ours.module, CPU, [text(5, seed) for seed in range(6)], GenerationSettings(2))
    assert [rows for rows, _ in shapes] == [2] * 9


class Generates(Callback):
    def after_step(self, run):
        settings = GenerationSettings(3, 1.0, batch_size=3, seed=0)
        Generates.replies = generate(run.model, run.mesh, PROMPTS, settings)
        if (built := BuiltModel.of(run.model)).adapter_configs:
            with built.adapter(None):
                Generates.of_base = generate(run.model, run.mesh, PROMPTS, settings)


LORA = {"peft": {"rank": 4, "alpha": 64, "dropout": 0.1}}


@pytest.mark.parametrize(
    "options",
    [
        {"activation_checkpointing": True, "model__config__attention_dropout": 0.1, "precision": "bf16"},
        LORA | {"swap__memory": "64GiB", "quantization": True},
    ],
    ids=["recomputed_bf16", "qlora_within_a_budget"],
)
def test_generating_between_steps_changes_no_bit_of_the_training(train, caplog, options):
    options = options | {"step_scheduler__max_steps": 2}
    with caplog.at_level("INFO"):
        ours = train(**options, callbacks__generates={"_target_": Generates})
    assert_identical(ours.gradients, train(**options).gradients)
    assert "waits for its longest reply" not in caplog.text


def test_with_the_adapter_off_a_model_in_training_replies_as_its_base(train, saved_model):
    train(**LORA, swap=True, callbacks__generates={"_target_": Generates})
    base = AutoModelForCausalLM.from_pretrained(saved_model())
    assert Generates.of_base == generate(base, CPU, PROMPTS, GenerationSettings(3, 1.0, seed=0)) != Generates.replies
