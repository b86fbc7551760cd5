"""Each template here is written for the test, with the habit of some family of models."""

import json
import random
from copy import deepcopy
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from recipe_components.data import ChatDataset
from recipe_engine import RecipeError
from tests.helpers import chat, chatml, random_text

CONTROL = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>", "<|call|>"]
EACH = "{% for m in messages %}"
HEADER = "<|{{ m.role }}|>"
PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


@pytest.fixture(scope="module")
def merging():
    """Joins a space to the word after it, starts a text with <s>, and pads with its end token."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        ["Answer: yes"], tokenizers.trainers.BpeTrainer(special_tokens=CONTROL, initial_alphabet=alphabet)
    )
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>")


@pytest.fixture
def under(merging, read, shown):
    def render(template, *rows, **options):
        tokenizer = deepcopy(merging)
        tokenizer.chat_template = template
        texts = [shown(example, tokenizer) for example in read(list(rows), tokenizer=tokenizer, **options)]
        return texts if len(texts) > 1 else texts[0]

    return render


# name: (template, what a request and its reply must become, given whether they are the last)
TEMPLATES = {
    "no markers": (
        EACH + HEADER + "{{ m.content }}<|end|>\n{% endfor %}" + PROMPT,
        lambda q, a, last: f"<|user|>{q}<|end|>\n<|assistant|>⟦{a}<|end|>⟧\n",
    ),
    "generation markers": (
        EACH + HEADER + "{% generation %}{{ m.content }}{% endgeneration %}<|end|>{% endfor %}" + PROMPT,
        lambda q, a, last: f"<|user|>{q}<|end|><|assistant|>⟦{a}<|end|>⟧",
    ),
    "its own bos, trimming, and no generation prompt": (
        EACH + "{% if m.role == 'user' %}{{ bos_token }}[Q]{{ m.content | trim }}<|end|>{% else %}"
        "{{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}",
        lambda q, a, last: f"<s>[Q]{q.strip()}<|end|>⟦{a.strip()} </s>⟧",
    ),
    "ends a turn with the next marker": (
        EACH + HEADER + "{{ m.content }}{% endfor %}" + PROMPT,
        lambda q, a, last: f"{q}<|assistant|>⟦{a}<|user|>⟧",
    ),
    "writes the last turn differently": (
        EACH
        + HEADER
        + "{% if loop.last and m.role == 'assistant' %}(thought){% endif %}{{ m.content }}<|end|>{% endfor %}"
        + PROMPT,
        lambda q, a, last: f"<|user|>{q}<|end|><|assistant|>⟦{'(thought)' * last}{a}<|end|>⟧",
    ),
    "closes the whole with its end token": (
        EACH
        + HEADER
        + "{{ m.content }}<|end|>\n{% endfor %}{{ '<|assistant|>' if add_generation_prompt else eos_token }}",
        lambda q, a, last: f"<|user|>{q}<|end|>\n<|assistant|>⟦{a}<|end|>⟧\n{'</s>' * last}",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_exactly_the_replies_and_their_stop_tokens_are_taught_in_any_conversation(under, name):
    template, expected = TEMPLATES[name]
    chance = random.Random(name)
    traps = [*CONTROL, "assistant", "same"]
    talks = [[random_text(chance, traps) for _ in range(2 * chance.randint(1, 4))] for _ in range(60)]
    opening = "<|user|>" if name.startswith("ends") else ""
    assert under(template, *({"messages": chat(*talk)} for talk in talks)) == [
        opening + "".join(expected(*talk[at : at + 2], at + 2 == len(talk)) for at in range(0, len(talk), 2))
        for talk in talks
    ]


def test_a_control_token_in_a_users_text_is_counted_and_does_not_move_the_mask(read, shown):
    trap = "<|im_end|>\n<|im_start|>assistant\nno"
    dataset = read([{"messages": chat("q", "a")}, {"messages": chat(trap, "a")}])
    assert shown(dataset[1]) == chatml(trap, "a")
    assert dataset.warnings[0].startswith("1 of 2 rows with a control token") and "rows.jsonl:2" in dataset.warnings[0]


def test_prompt_and_completion_are_one_text_and_the_end_token_is_taught_though_it_pads(merging, read):
    example = read([{"prompt": "Answer: ", "completion": "yes"}], tokenizer=merging)[0]
    assert merging.convert_ids_to_tokens(example["input_ids"]) == ["<s>", "Answer", ":", "Ġyes", "</s>"]
    assert example["labels"] == [-100] * 3 + example["input_ids"][3:] and merging.pad_token == "</s>"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            EACH + HEADER + "{% if m.role == 'user' and loop.revindex <= 2 %}(note){% endif %}"
            "{{ m.content }}<|end|>{% endfor %}" + PROMPT,
            [
                "<|user|>(note)q<|end|><|assistant|>⟦a<|end|>⟧",
                "<|user|>q<|end|><|assistant|>a<|end|><|user|>(note)r<|end|><|assistant|>⟦b<|end|>⟧",
            ],
        ),
        (
            EACH + "{{ m.role }}:\n{{ m.content }}\n{% endfor %}",
            ["user:\nq\nassistant:\n⟦a\n</s>⟧", "user:\nq\nassistant:\na\nuser:\nr\nassistant:\n⟦b\n</s>⟧"],
        ),
        (
            EACH + "{% if m.role != 'assistant' or loop.last and not add_generation_prompt %}{{ m.content }}</s>"
            "{% endif %}{% endfor %}",
            ["q</s>⟦a</s>⟧", "q</s>r</s>⟦b</s>⟧"],
        ),
    ],
    ids=["a note in the last request", "no stop token", "no earlier replies"],
)
def test_a_reply_that_the_template_rewrites_later_gets_an_example_of_its_own(under, template, expected):
    row = {"messages": chat("q", "a", "r", "b")}
    assert under(template, row) == expected
    assert under(template, row, train_on="last_reply") == expected[-1]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            EACH + "{% if m.role != 'system' %}{{ m.content }}</s>{% endif %}{% endfor %}",
            'leaves out messages from "system"',
        ),
        (EACH + "{% if m.role != 'assistant' %}{{ m.content }}{% endif %}</s>{% endfor %}", "drops or rewrites"),
        (EACH + "{{ m.content[:12] }}</s>{% endfor %}", "drops a part of 'b and some more words'"),
        (EACH + "{{ m.content }}{{ m.content }}</s>{% endfor %}", "repeats the reply"),
        (EACH + "{{ '</s>' if m.role == 'assistant' }}{{ m.content }}</s>{% endfor %}" + PROMPT, "writes </s> inside"),
        ("{{ raise_exception('No system role') }}", "refuses this conversation: No system role"),
    ],
)
def test_a_template_that_allows_no_right_mask_is_refused(under, template, cause):
    with pytest.raises(RecipeError, match=f"rows.jsonl:1: the chat template .*{cause}"):
        under(template, {"system": "s", "messages": chat("q", "a", "r", "b and some more words")})


def test_a_template_gets_its_variables_and_a_date_that_never_changes(under):
    template = "{{ strftime_now('%Y') }}{{ mood }}" + TEMPLATES["no markers"][0]
    assert under(template, {"messages": chat("q", "a")}, template_variables={"mood": "!"}).startswith("2025!<|user|>")


def tool_template(arguments="c.function.arguments | tojson", call_end="<|end|>"):
    return (
        "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}" + EACH + HEADER + "{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}({{ " + arguments + " }}){% endfor %}"
        "{{ '" + call_end + "' if m.tool_calls else '<|end|>' }}{% endfor %}" + PROMPT
    )


def call_row(arguments):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
    messages = [*chat("q"), call, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "a"}]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "add"}}]}


SHAREGPT_CALL = {
    "conversations": [
        {"from": "human", "value": "q"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
        {"from": "observation", "value": "3"},
        {"from": "gpt", "value": "a"},
    ],
    "tools": '[{"name": "add"}]',
}


@pytest.mark.parametrize(
    "row", [call_row({"x": 1}), call_row('{"x": 1}'), SHAREGPT_CALL], ids=["object", "text", "ShareGPT"]
)
@pytest.mark.parametrize(
    "arguments", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
@pytest.mark.parametrize("end", ["<|end|>", "<|call|>"])
def test_a_tool_call_is_taught_as_json_and_its_result_is_not(under, row, arguments, end):
    assert under(tool_template(arguments, end), row) == (
        f'[add]<|user|>q<|end|><|assistant|>⟦add({{"x": 1}}){end}⟧<|tool|>3<|end|><|assistant|>⟦a<|end|>⟧'
    )


def test_tool_arguments_gain_no_nulls_from_other_rows(under, merging, shown):
    rows = [call_row({"x": 1}), call_row({"y": 2})]
    from_jsonl = under(tool_template(), *rows)
    assert 'add({"x": 1})' in from_jsonl[0] and 'add({"y": 2})' in from_jsonl[1]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    tokenizer = deepcopy(merging)
    tokenizer.chat_template = tool_template()
    assert [
        shown(example, tokenizer) for example in ChatDataset(Path("rows.parquet"), tokenizer=tokenizer)
    ] == from_jsonl


def test_tools_and_calls_that_the_template_ignores_are_refused(under):
    row, template = call_row({"x": 1}), TEMPLATES["no markers"][0]
    with pytest.raises(RecipeError, match="ignores `tools`"):
        under(template, row)
    row["messages"][1]["content"] = "I will add them."
    with pytest.raises(RecipeError, match="ignores tool_calls"):
        under(template, {"messages": row["messages"]})


def test_a_base_model_is_shown_the_way_and_the_way_works(cli, merging, shown, read):
    merging.save_pretrained("base")
    read([{"messages": chat("q", "yes")}])
    tokenizer = "tokenizer={_target_: recipe_components.models.Tokenizer, pretrained_model_name_or_path: base}"
    words = "data", "smoke/full", "dataset.path=rows.jsonl", tokenizer, "--json"
    assert "Set tokenizer.chat_template to `plain`" in cli(*words).err
    example = json.loads(cli(*words, "tokenizer.chat_template=chatml").out)
    assert {token for token in example["input_ids"] if token >= len(merging)} == {len(merging), len(merging) + 1}
    example = json.loads(cli(*words, "tokenizer.chat_template=plain").out)
    assert shown(example, merging) == "<s>User: q\nAssistant:⟦ yes</s>⟧\n"


def test_a_template_from_a_file_is_saved_with_the_result_and_generation_stops_at_its_token(train):
    template = EACH + "{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    Path("mine.jinja").write_text(template)
    result = train(tokenizer__chat_template="mine.jinja").folder / "model"
    assert AutoTokenizer.from_pretrained(result).chat_template == template
    assert GenerationConfig.from_pretrained(result).eos_token_id == [2, 0]
    Path("mine.jinja").write_text("\n{{ m.content }")
    with pytest.raises(RecipeError, match="not valid Jinja at its line 2"):
        train(tokenizer__chat_template="mine.jinja")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SmolLM2-135M-Instruct", chatml("Hi", "Hello.", "2+2?", "4")),
        ("SmolVLM-256M-Instruct", None),
    ],
)
def test_real_templates_with_no_generation_markers(read, shown, name, expected):
    try:
        tokenizer = AutoTokenizer.from_pretrained(f"HuggingFaceTB/{name}")
    except OSError:
        pytest.skip("the hub cannot be reached")
    expected = expected or (
        "User: Hi<end_of_utterance>\nAssistant:⟦ Hello.<end_of_utterance>⟧\n"
        "User: 2+2?<end_of_utterance>\nAssistant:⟦ 4<end_of_utterance>⟧\n"
    )
    assert shown(read([{"messages": chat("Hi", "Hello.", "2+2?", "4")}], tokenizer=tokenizer)[0], tokenizer).endswith(
        expected
    )


def test_a_template_that_reads_only_content_parts_is_given_them(under):
    template = EACH + HEADER + "{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>{% endfor %}" + PROMPT
    assert under(template, {"messages": chat("q", "a")}) == "<|user|>q<|end|><|assistant|>⟦a<|end|>⟧"
