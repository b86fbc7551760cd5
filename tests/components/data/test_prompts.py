"""`PromptDataset`: a row gives the very prompt that the model gets in use, and keeps its other fields."""

import pickle
from pathlib import Path

import pytest

from recipe_components.data import HubPromptDataset, PromptDataset
from recipe_engine import ContextLength, RecipeError
from tests.helpers import chat, write_jsonl

SYSTEM = {"role": "system", "content": "Be brief."}


def tokens_of(tokenizer, request):
    if isinstance(request, str):
        return tokenizer.encode(request)
    return tokenizer.apply_chat_template(request, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize(
    ("row", "options", "request_"),
    [
        ({"prompt": chat("Why?"), "answer": [1, 2], "label": 0}, {}, chat("Why?")),
        ({"prompt": "Once upon", "answer": "a time"}, {}, "Once upon"),
        ({"prompt": "Once upon", "completion": " a time"}, {}, "Once upon"),
        ({"text": "Once upon"}, {}, "Once upon"),
        ({"prompt": "Why?"}, {"columns": {"question": "prompt"}}, chat("Why?")),
        ({"prompt": "Why?", "system": "Be brief."}, {}, [SYSTEM, *chat("Why?")]),
        ({"Question": "Why?", "answer": {"a": 1}}, {}, chat("Why?")),
        ({"problem": "Why?", "solution": ""}, {}, chat("Why?")),
        ({"instruction": "Add.", "input": "1 2"}, {}, chat("Add.\n\n1 2")),
        ({"messages": chat("Hi", "Hello", "Why?")}, {}, chat("Hi", "Hello", "Why?")),
        ({"messages": chat("Why?", "So.")}, {}, chat("Why?")),
        ({"prompt": chat("Why?"), "chosen": "So.", "rejected": "No."}, {}, chat("Why?")),
        (
            {"question": "Raw", "prompt": [SYSTEM, *chat("Why?")], "answer": 2, "input": [1]},
            {},
            [SYSTEM, *chat("Why?")],
        ),
        ({"prompt": "1+1=", "response": "2", "messages": chat("Hi", "Ho")}, {}, "1+1="),
        ({"prompt": None, "question": "Why?", "context": "Rain."}, {}, chat("Rain.\n\nWhy?")),
        ({"prompt": "Other", "title": "Why?"}, {"columns": {"question": "title"}}, chat("Why?")),
        ({"a": 1, "b": 2}, {"format": {"question": "{a} + {b}?"}}, chat("1 + 2?")),
    ],
)
def test_a_row_gives_the_prompt_of_the_stock_tokenizer(tokenizer, row, options, request_):
    (example,) = PromptDataset(rows=[row], tokenizer=tokenizer, **options)
    assert example["input_ids"] == tokens_of(tokenizer, request_) and set(example["labels"]) == {-100}
    assert (example["prompt"]["request"], example["prompt"]["row"]) == (request_, row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"title": "Why?"}, "the row has title, and no prompt"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": " "}, "the prompt is empty"),
        ({"question": None, "answer": 1}, "the question is empty"),
        ({"prompt": []}, "the prompt is empty"),
        ({"messages": chat("Why?", "So.")[1:]}, "the prompt is empty"),
        ({"input_ids": [1, 2]}, "and no prompt"),
        ({"prompt": chat("Why?", "<think>")}, "ends in a reply's beginning"),
        ({"question": "What?", "image": "a.png"}, "has images"),
        ({"question": "x" * 99}, "leaves no room for a reply"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tokenizer, row, message):
    write_jsonl(Path("a.jsonl"), [{"question": "Why?"}, row])
    with pytest.raises(RecipeError, match=rf"a\.jsonl:2: .*{message}"):
        PromptDataset("a.jsonl", tokenizer=tokenizer, model_context=ContextLength(64, False))


def test_a_long_prompt_is_dropped_and_not_cut_and_plain_text_is_told(tokenizer):
    dataset = PromptDataset(rows=[{"prompt": "x" * 50}, {"prompt": "Why?"}], tokenizer=tokenizer, max_length=20)
    assert [own["prompt"]["place"] for own in dataset] == ["rows:2"]
    assert all(text in " ".join(dataset.warnings) for text in ("over max_length", "columns: {question: prompt}"))


def test_held_out_prompts_keep_their_rows_in_a_worker_too(tokenizer):
    Path("a.csv").write_text("question,answer\n" + "".join(f"What is {n}?,{n}\n" for n in range(10)))
    dataset = PromptDataset("a.csv", tokenizer=tokenizer, validation_fraction=0.3)
    prompts = [own["prompt"] for part in (dataset, pickle.loads(pickle.dumps(dataset.held_out))) for own in part]
    assert len(dataset) == 7 and sorted(own["row"]["answer"] for own in prompts) == list("0123456789")
    for own in prompts:
        assert own["input_ids"] == tokens_of(tokenizer, chat(f"What is {own['row']['answer']}?"))
        assert own["place"] == f"a.csv:{int(own['row']['answer']) + 2}"


def test_the_fingerprint_follows_what_the_rewards_read_and_not_where_the_rows_are(tokenizer):
    rows = [{"question": "Why?", "answer": "So."}]
    Path("set").mkdir()
    write_jsonl(Path("set/train.jsonl"), rows)
    own, changed = (PromptDataset(rows=own, tokenizer=tokenizer) for own in (rows, [rows[0] | {"answer": "No."}]))
    assert HubPromptDataset("set", tokenizer=tokenizer).fingerprint == own.fingerprint != changed.fingerprint
    assert own.stop_tokens == [tokenizer.convert_tokens_to_ids("<|im_end|>")]
