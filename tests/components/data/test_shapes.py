import json
from pathlib import Path

import pytest

from recipe_engine import RecipeError, load_recipe
from tests.helpers import chat, chatml

SYSTEM = "<|im_start|>system\nS<|im_end|>\n"


def share(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in pairs]


@pytest.mark.parametrize(
    ("row", "shape", "text"),
    [
        ({"messages": chat("q", "a", "r", "b")}, "messages", chatml("q", "a", "r", "b")),
        ({"messages": json.dumps(chat("q", "a"))}, "messages", chatml("q", "a")),
        (
            {"Messages": [{"Role": "User", "Content": "q"}, {"role": "gpt", "content": "a"}]},
            "messages",
            chatml("q", "a"),
        ),
        (
            {"messages": chat([{"type": "text", "text": "q"}, {"type": "text", "text": "!"}], "a")},
            "messages",
            chatml("q!", "a"),
        ),
        ({"messages": chat("q", "a", "bye")}, "messages", chatml("q", "a", "bye")),
        (
            {"conversations": share(("human", "q"), ("gpt", "a")), "system": "S"},
            "conversations",
            SYSTEM + chatml("q", "a"),
        ),
        ({"instruction": "q", "input": "i", "output": "a", "text": "x"}, "instruction/output", chatml("q\n\ni", "a")),
        (
            {"instruction": "q", "input": None, "output": "a", "history": [["h", "g"]]},
            "instruction/output",
            chatml("h", "g", "q", "a"),
        ),
        ({"instruction": "q", "context": "c", "response": "a"}, "instruction/response", chatml("c\n\nq", "a")),
        ({"input": "q", "output": "a"}, "input/output", chatml("q", "a")),
        ({"messages": None, "question": "q", "answer": True}, "question/answer", chatml("q", "true")),
        ({"prompt": "Q: ", "completion": "a"}, "prompt/completion", "Q: ⟦a<|im_end|>⟧"),
        ({"prompt": "Q: ", "completion": "a<|im_end|>"}, "prompt/completion", "Q: ⟦a<|im_end|>⟧"),
        (
            {"prompt": chat("q", "x", "r"), "completion": chat("", "a")[1:]},
            "prompt/completion",
            chatml("q", "x", "r", "a", untaught=[1]),
        ),
        ({"text": "abc"}, "text", "a⟦bc<|im_end|>⟧"),
    ],
)
def test_a_shape_is_recognised_named_and_taught(read, shown, row, shape, text):
    dataset = read([row])
    assert shown(dataset[0]) == text and f"1 as {shape}," in dataset.summary


@pytest.mark.parametrize(
    ("extra", "labels"),
    [
        ({}, [-100, 6, 7, 0]),
        ({"labels": [5, -100, 7, 0], "attention_mask": [1, 1, 1, 0]}, [-100, -100, 7]),
        ({"completion_mask": [0, 0, 1, 1]}, [-100, -100, 7, 0]),
    ],
)
def test_tokenized_rows_are_taken_as_they_are(read, extra, labels):
    assert read([{"input_ids": [5, 6, 7, 0]} | extra])[0] == {
        "input_ids": [5, 6, 7, 0][: len(labels)],
        "labels": labels,
    }


@pytest.mark.parametrize(("train_on", "untaught"), [("replies", [3]), ("last_reply", [1, 3])])
def test_weight_0_and_train_on_choose_the_replies(read, shown, train_on, untaught):
    messages = chat(*"qaxbyc")
    messages[3]["weight"] = 0
    assert shown(read([{"messages": messages}], train_on=train_on)[0]) == chatml(*"qaxbyc", untaught=untaught)


def test_everything_can_be_taught(read):
    example = read([{"messages": chat("q", "a")}], train_on="everything")[0]
    assert example["labels"] == [-100, *example["input_ids"][1:]]


def test_columns_and_formats_make_a_shape_from_other_fields(read, shown):
    row = {"Title": "T", "context": "C", "answers": {"text": ["a", "b"]}, "id": 3}
    dataset = read(
        [row], columns={"answer": "answers.text.0"}, format={"system": "S", "question": "{{{title}}} {context}"}
    )
    assert shown(dataset[0]) == SYSTEM + chatml("{T} C", "a") and "Fields not used: id." in dataset.summary
    assert shown(read("A title\nask;answer\nq;a\n", "a.csv", columns={"question": "ask"})[0]) == chatml("q", "a")
    with pytest.raises(RecipeError, match=r"rows\.jsonl:1: the row has no titel\. Did you mean title"):
        read([row], format={"text": "{titel}"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": {"title": "question"}}, "The known name goes on the left"),
        ({"columns": {"question": "a", "completion": "b"}}, "no one shape has those"),
        ({"format": {"text": '{"a": 1}'}}, "Write a brace that is text as {{"),
        ({"on_long_row": "drop"}, "no effect without max_length"),
        ({"encoding": "ansi-ish"}, "must be an encoding"),
        ({"max_lenght": 5}, "Did you mean max_length"),
    ],
)
def test_check_finds_faulty_data_options(options, cause):
    with pytest.raises(RecipeError, match=cause):
        load_recipe("smoke/full", {"dataset": options})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": chat("q")}, 'the last message is from "user", so there is nothing to learn'),
        ({"messages": []}, "there are no messages"),
        ({"messages": chat("q", None)}, "message 2 has null or no content"),
        ({"messages": chat("q", " ")}, "message 2 is an empty reply"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "Did you mean assistant"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "has the weight 0.5"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0}]}, "every reply has weight 0"),
        ({"messages": chat([{"type": "image_url"}], "a")}, 'a part of type "image_url"'),
        ({"messages": ["q", "a"]}, "must be an object"),
        ({"question": "q", "answer": {"a": 1}}, "must be text, not an object"),
        ({"question": "q", "answer": float("nan"), "text": "q"}, "the answer is empty"),
        ({"question": "", "answer": "a"}, "the question is empty"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "Do not shift the labels"),
        ({"input_ids": [5, 6, 7], "labels": [5]}, "one for each of the 3 input_ids"),
        ({"input_ids": [5, 259]}, "259 is not a token"),
        ({"input_ids": [5]}, "nothing to learn"),
        ({"input_ids": []}, "nothing to learn"),
        ("words", "a row must be an object"),
    ],
)
def test_a_bad_row_is_refused_with_its_line_and_cause(read, row, cause):
    with pytest.raises(RecipeError, match=f"rows.jsonl:2: .*{cause}(.|\n)*on_bad_row: skip"):
        read([{"text": "fine"}, row])


def test_a_bad_row_stops_the_run_before_the_model_is_looked_for(cli):
    Path("a.jsonl").write_text('{"question": "q"}\n')
    result = cli("smoke/full", "dataset.path=a.jsonl", "model.config=null", "model.pretrained_model_name_or_path=.")
    assert result.status == 2 and result.err.startswith("a.jsonl:1: ")


LENGTHS = [
    {"prompt": "p" * 40, "completion": "a"},
    {"prompt": "p", "completion": "a" * 40},
    {"prompt": "p", "completion": "a"},
]


def test_long_rows_are_cut_or_dropped_and_counted(read, shown):
    cut = read(LENGTHS, max_length=16)
    assert list(map(shown, cut)) == [f"p⟦{'a' * 15}⟧", "p⟦a<|im_end|>⟧"]
    assert cut.warnings == [
        "1 of 3 rows dropped because nothing is taught within max_length; the first is rows.jsonl:1.",
        "1 of 3 rows cut to max_length; the first is rows.jsonl:2.",
    ]
    dropped = read(LENGTHS, max_length=16, on_long_row="drop")
    assert len(dropped) == 1 and dropped.warnings[0].startswith("2 of 3 rows dropped")


def test_long_rows_are_refused_on_request_or_when_none_remain(read):
    with pytest.raises(RecipeError, match=r"rows\.jsonl:1: the row has 42 tokens, over the max_length of 16"):
        read(LENGTHS, max_length=16, on_long_row="refuse", on_bad_row="skip")
    with pytest.raises(RecipeError, match=r"nothing is taught within max_length(.|\n)*no example"):
        read(LENGTHS[:1], max_length=16)


def test_the_counts_are_shown_before_training_and_by_the_data_command(cli, read):
    read(LENGTHS)
    words = "smoke/full", "dataset.path=rows.jsonl", "dataset.max_length=16"
    assert "1 of 3 rows cut" in cli(*words).err.partition("step 0")[0]
    assert all(
        part in cli("data", *words).out for part in ("1 of 3 rows cut", "shortest 3", "longest 16", "3 as prompt")
    )
