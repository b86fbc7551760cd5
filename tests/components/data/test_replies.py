"""Marks that turn a reply off, further shapes, reasoning and tools, each against text that is written out here."""

import json
import re
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

from recipe_components.data import HubDataset, Mixture, PackedLoader
from recipe_components.models import ByteTokenizer
from recipe_engine import RecipeError, Span, load_recipe
from tests.chat_rule import tokenizer_for
from tests.components.data.test_files import as_csv
from tests.helpers import FORGETFUL, chat, chatml, reasoned, write_jsonl


@pytest.fixture
def under(tokenizer):
    def with_template(template):
        other = deepcopy(tokenizer)
        other.chat_template = template
        return other

    return with_template


def marked(**marks):
    messages = chat("q", "a", "r", "b")
    messages[1] |= marks
    return {"messages": messages}


@pytest.mark.parametrize("key", ["weight", "loss_weight", "loss", "train", "Training"])
@pytest.mark.parametrize(("value", "untaught"), [(False, [1]), (0.0, [1]), ("FALSE", [1]), (True, []), (None, [])])
def test_a_known_mark_turns_a_reply_off(read, shown, key, value, untaught):
    dataset = read([marked(**{key: value})])
    assert shown(dataset[0]) == chatml("q", "a", "r", "b", untaught=untaught) and not dataset.warnings


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (marked(compute_loss=False), "compute_loss"),
        (marked(masked=True), "masked"),
        (marked() | {"loss_mask": [0, 0, 0, 1]}, "loss_mask"),
        (marked() | {"sample_weight": 0.5}, "sample_weight"),
        (marked(compute_loss=True, id=0) | {"label": "sport", "split": "train"}, None),
    ],
)
def test_an_unknown_field_that_looks_like_a_mark_is_named(read, shown, row, name):
    dataset = read([row])
    assert shown(dataset[0]) == chatml("q", "a", "r", "b")
    assert [line.partition(", which")[0] for line in dataset.warnings] == [f"1 of 1 rows with {name}"] * bool(name)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (marked(loss_weight=0.5), "message 2 has the loss_weight 0.5"),
        (marked() | {"label": False}, "KTO"),
        ({"prompt": "q", "completion": "a", "label": "False"}, "KTO"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "DPO"),
        ({"messages": chat("q"), "chosen": "a", "rejected": "b"}, "DPO"),
        ({"chosen": chat("q", "a"), "rejected": chat("q", "b")}, "DPO"),
        (marked(thinking="x", reasoning="y"), "reasoning under several names"),
        (marked(content="<think>x</think>a", reasoning="y"), "both in a field and in its content"),
    ],
)
def test_a_row_that_is_meant_otherwise_is_refused(read, row, cause):
    with pytest.raises(RecipeError, match=f"rows.jsonl:1: .*{cause}"):
        read([row])


THOUGHT = "<think>\nwhy\n</think>\n\na"


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        ({"query": "r", "response": "b", "history": [["q", "a"]]}, {}, chatml(*"qarb")),
        ({"conversation": [{"human": "q", "assistant": "a"}, {"assistant": "b", "human": "r"}]}, {}, chatml(*"qarb")),
        ({"messages": chat(*([{"type": "text", "value": text}] for text in "qa"))}, {}, chatml("q", "a")),
        ({"problem": "q", "solution": "a"}, {}, chatml("q", "a")),
        ({"messages": chat("q", "a"), "label": True}, {}, chatml("q", "a")),
        ({"messages": chat("q", [{"type": "thinking", "thinking": "why"}, "a"])}, {}, chatml("q", THOUGHT)[:-1]),
        ({"question": "q", "answer": "a", "cot": "why"}, {"columns": {"reasoning": "cot"}}, chatml("q", THOUGHT)[:-1]),
        ({"question": "q", "answer": "a", "reasoning": "a remark"}, {}, chatml("q", "a")),
    ],
)
def test_further_shapes_are_read(read, shown, row, options, text):
    assert shown(read([row], **options)[0]) == text


@pytest.mark.parametrize("reply", [{"thinking": "why"}, {"content": "<think>why</think> a"}], ids=["key", "inline"])
def test_reasoning_is_dropped_on_purpose_and_counted(read, shown, reply):
    dataset = read([marked(**reply)], reasoning="drop")
    assert shown(dataset[0]) == chatml(*"qarb") and "The reasoning of 1 rows is dropped." in dataset.summary


def test_reasoning_that_a_template_closes_by_default_is_switched_on_or_refused(read, shown, under):
    closing = FORGETFUL + "{{ '<think></think>' if add_generation_prompt and not may_think }}"
    dataset = read([reasoned("q", "a")], tokenizer=under(closing))
    assert shown(dataset[0]) == chatml("q", "<think>why a</think>a")
    assert "template_variables: {may_think: true}" in dataset.warnings[0]
    assert not read([reasoned("q", "a")], tokenizer=under(closing), template_variables={"may_think": True}).warnings
    with pytest.raises(RecipeError, match="gives the model no place for it"):
        read([reasoned("q", "a")], tokenizer=under(closing), template_variables={"may_think": False})


def test_data_shows_and_counts_a_conversation_that_is_split(cli):
    Path("own.jinja").write_text(FORGETFUL)
    write_jsonl(Path("rows.jsonl"), [reasoned(*"qarb"), {"messages": chat(*"sctd")}])
    words = "dataset.path=rows.jsonl", "dataset.validation_fraction=null", "tokenizer.chat_template=own.jinja"
    out = cli("data", "smoke/full", *words).out
    assert chatml("q", "<think>why a</think>a").strip() in out and chatml(*"sctd") in out
    assert chatml("q", "a", "r", "<think>why b</think>b", untaught=[1]) in out
    assert "example 2, from the same conversation as example 1" in out and "example 3:" in out
    assert "1 conversations are split into 2 examples" in out


def test_data_shows_escape_codes_as_text(cli):
    write_jsonl(Path("rows.jsonl"), [{"question": "\x1b[2Jq\x9b", "answer": "a\x07", "\x1b]0;title": 1}] * 4)
    result = cli("data", "smoke/full", "dataset.path=rows.jsonl")
    assert "\\x1b[2Jq" in result.out and not {*"\x1b\x9b\x07"} & {*result.out, *result.err}


SPLIT = [reasoned(*(f"{number:02}{letter}" for letter in "qarbsc")) for number in range(12)]


def numbers_in(examples):
    """Which conversation each example is from."""
    return [int(ByteTokenizer().decode(example["input_ids"][6:8])) for example in examples]


@pytest.mark.parametrize("source", ["file", "mixture", "stream"])
@pytest.mark.parametrize("pack_length", [None, 450])
def test_a_conversations_examples_stay_together_when_shuffled_or_packed(read, under, source, pack_length):
    dataset, options = read(SPLIT, tokenizer=under(FORGETFUL)), {"pack_length": pack_length}
    if source == "stream":
        dataset = HubDataset(str(Path.cwd()), streaming=True, tokenizer=under(FORGETFUL))
        options["shuffle_buffer"] = 36
    elif source == "mixture":
        parts = [SPLIT[:6], SPLIT[6:]] if pack_length else [SPLIT]  # Without packs, the members take turns.
        members = {str(at): read(part, f"{at}.jsonl", tokenizer=under(FORGETFUL)) for at, part in enumerate(parts)}
        dataset = Mixture(load_recipe("smoke/full"), members)
    loader = PackedLoader(dataset, 0, True, collate_fn=numbers_in, **options)
    items = list(loader.read(Span(1, at, at + 1) for at in range(12 if pack_length else 36)))
    order = [number for item in items for number in item]
    assert order[::3] == order[1::3] == order[2::3] != sorted(order[::3]) == list(range(12))


def test_a_stream_resumes_in_the_middle_of_a_conversation(under, shown):
    write_jsonl(Path("train.jsonl"), SPLIT)

    def loader():
        dataset = HubDataset(str(Path.cwd()), streaming=True, tokenizer=under(FORGETFUL))
        return PackedLoader(dataset, 0, True, collate_fn=lambda batch: shown(batch[0]), shuffle_buffer=4)

    def take(reader, start, stop):
        return list(reader.read(Span(1, at, at + 1) for at in range(start, stop)))

    whole = take(loader(), 0, 36)
    assert len(set(whole)) == 36
    for stop in (5, 9):
        running, resumed = loader(), loader()
        take(running, 0, stop)
        resumed.load_state_dict(json.loads(json.dumps(running.state_dict())))
        assert take(resumed, stop, 36) == whole[stop:]


def test_no_conversation_is_partly_held_out(read, under):
    dataset = read(SPLIT, tokenizer=under(FORGETFUL), validation_fraction=0.25)
    held_out, kept = numbers_in(dataset.held_out), numbers_in(dataset)
    assert (len(held_out), len(kept)) == (9, 27) and not {*held_out} & {*kept}


def test_a_reply_keeps_its_prompts_own_tokens_where_the_two_would_join(read):
    tokenizer = tokenizer_for(ByteTokenizer().chat_template)
    examples = list(read([{"messages": chat("q", "\na", "r", "b")}], tokenizer=tokenizer))
    for example, messages, reply in zip(examples, (chat("q"), chat("q", "\na", "r")), ("\na", "b"), strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert example["input_ids"][: len(prompt)] == prompt
        assert tokenizer.decode([label for label in example["labels"] if label != -100]) == f"{reply}<|im_end|>"


ADD = {"name": "add", "parameters": {"type": "object"}}
CALLED = '<tool_call>\n{"name": "add", "arguments": {"x": "é"}}\n</tool_call>'
OFFERED = f"S\n\nTools that you can call:\n{json.dumps(ADD)}"
WITH_TOOLS = {
    "chatml": f"<|im_start|>system\n{OFFERED}<|im_end|>\n"
    + chatml("q", f"t\n{CALLED}")
    + '<|im_start|>tool\n{"sum": 3}<|im_end|>\n<|im_start|>assistant\n⟦a<|im_end|>⟧\n',
    "plain": f"System: {OFFERED}\nUser: q\nAssistant:⟦ t\n{CALLED}<|im_end|>⟧\n"
    'Tool: {"sum": 3}\nAssistant:⟦ a<|im_end|>⟧\n',
}


def calling(arguments, result='{"sum": 3}'):
    call = {"role": "assistant", "content": "t", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
    messages = [*chat("q"), call, {"role": "tool", "content": result}, {"role": "assistant", "content": "a"}]
    return {"system": "S", "messages": messages, "tools": [ADD]}


AS_BLOCKS = {
    "system": "S",
    "messages": chat(
        "q",
        [{"type": "text", "text": "t"}, {"type": "tool_use", "id": "1", "name": "add", "input": {"x": "é"}}],
        [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": '{"sum": 3}'}]}],
        "a",
    ),
    "tools": [{"name": "add", "input_schema": {"type": "object"}}],
}


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize(
    "row",
    [calling({"x": "é"}), calling(json.dumps(json.dumps({"x": "é"}))), calling({"x": "é"}, {"sum": 3}), AS_BLOCKS],
    ids=["object", "encoded twice", "a result that is an object", "content blocks"],
)
def test_the_bundled_templates_write_tools_calls_and_results(read, shown, name, row):
    dataset = read([row], tokenizer=ByteTokenizer(chat_template=name))
    assert shown(dataset[0]).removeprefix("<|im_start|>" * (name == "plain")) == WITH_TOOLS[name]
    assert not dataset.warnings


def test_arguments_that_are_no_object_are_refused(read):
    with pytest.raises(RecipeError, match="the arguments of a tool call in message 2 must be an object, not 3"):
        read([calling("3")])


@pytest.mark.parametrize("result", [["x", "y"], [{"id": 7, "text": "x"}], [{"type": "text/plain"}], []], ids=str)
def test_a_result_that_is_a_list_of_data_is_written_as_json(read, shown, result):
    assert f"<|im_start|>tool\n{json.dumps(result)}<|im_end|>" in shown(read([calling({}, result)])[0])


def test_calls_and_reasoning_under_unknown_names_are_named(read):
    assert "a reply that has toolcalls, thought," in read([marked(toolCalls=[ADD], thought="x")]).warnings[0]
    assert not read([marked(finish_reason="stop", thinking="x", reasoning_details=["x"])]).warnings
    with pytest.raises(RecipeError, match="has `kwargs`, and no `arguments`"):
        read([marked(tool_calls=[{"name": "add", "kwargs": {"x": 1}}])])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a"},
        {"question": "q", "chosen": "a"},
        {"instruction": "q", "input": "", "chosen": "a"},
        {"prompt": "q", "chosen": chat("q", "a")},
        {"prompt": chat("q"), "chosen": chat("q", "a")[1:]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}},
    ],
)
def test_the_remedy_for_preference_rows_works(read, shown, row):
    with pytest.raises(RecipeError, match="DPO") as refusal:
        read(rows := [row | {"rejected": "b"}])
    columns = yaml.safe_load(re.search(r"columns: (\{.*?\})", str(refusal.value))[1])
    assert shown(read(rows, columns=columns)[0]) == chatml("q", "a")


def test_a_table_may_hold_a_prompt_and_its_completion_as_messages(read, shown):
    row = {"prompt": json.dumps(chat("q")), "completion": json.dumps(chat("q", "a")[1:])}
    assert shown(read(as_csv([row]), "rows.csv")[0]) == chatml("q", "a")


def test_a_conversation_that_loses_only_some_of_its_examples_is_counted_so(read, under):
    dataset = read([reasoned(*"qarb")], tokenizer=under(FORGETFUL), max_length=50, on_long_row="drop")
    assert len(dataset) == 1 and "of which some are dropped" in dataset.warnings[0]
