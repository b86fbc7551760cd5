"""The prompts of `generate` and of samples are those that training made of the same rows."""

import io
import json
from pathlib import Path

import pytest

import recipe_engine
from recipe_components.generation import decoding
from recipe_components.lm import Completion
from tests.helpers import FORGETFUL, chat, reasoned, write_jsonl
from tests.parts import Recorder

ADD = {"name": "add", "parameters": {"type": "object"}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'
CALLING = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"x": 1}}}] * 2}
RESULTS = [{"role": "tool", "content": text} for text in "34"]
WITH_TOOLS = {"messages": [*chat("q"), CALLING, *RESULTS, *chat("", "a", "r", "b")[1:]], "tools": [ADD]}


@pytest.fixture
def scripted(monkeypatch, tokenizer):
    """Stands for decoding: it keeps each prompt's tokens, and writes the next of `replies`."""

    def complete(model, mesh, task, settings):
        complete.prompts.append(task.prompt["input_ids"][0].tolist())
        tokens = tokenizer.encode(f"{complete.replies.pop(0) if complete.replies else 'a'}<|im_end|>")
        task.is_complete(tokens)
        return Completion(tokens, False)

    complete.prompts, complete.replies = [], []
    monkeypatch.setattr(decoding, "complete", complete)
    return complete


def train_on(recipe, row, folder="run", **overrides):
    """Return the tokens before each reply in training."""
    path = write_jsonl(Path(folder).with_suffix(".jsonl"), [row])
    settings = {"dataset.path": path, "output_dir": folder, "step_scheduler.max_steps": 1, "checkpoint": None}
    settings |= {"callbacks.recorder._target_": "tests.parts.Recorder"}
    recipe_engine.run(recipe, settings | {key.replace("__", "."): value for key, value in overrides.items()})
    prompts = []
    for example in Recorder.latest.run.dataloader.dataset:
        labels = example["labels"]
        starts = [at for at in range(1, len(labels)) if labels[at - 1] == -100 != labels[at]]
        prompts += [example["input_ids"][:start] for start in starts]
    return prompts


HEADLINES = {"system": "Write headlines.", "question": "Sum up: {body}!", "answer": "{title}"}


@pytest.mark.parametrize(
    ("row", "options", "given"),
    [
        ({"body": "q", "title": "a"}, {"dataset__format": HEADLINES}, "q"),
        ({"system": "S", "messages": chat("q", "a")}, {}, "q"),
        (
            {"text": "q", "to": "a"},
            {"dataset__format": {"instruction": "Do.", "input": "{text}", "output": "{to}"}},
            "q",
        ),
        ({"q": "q", "a": "a"}, {"dataset__format": {"prompt": "Q: {q}\nA:", "completion": " {a}"}}, "q"),
        ({"prompt": "Q: q", "completion": "a"}, {}, "Q: q"),
        ({"query": "Do", "input": "q", "response": "a"}, {}, {"query": "Do", "input": "q"}),
        (
            {"body": "q", "paper": "P", "title": "a"},
            {"dataset__format": HEADLINES | {"system": "You write for {paper}."}},
            {"body": "q", "paper": "P"},
        ),
        ({"messages": chat("q", "a"), "tools": [ADD]}, {}, {"messages": chat("q", "a"), "tools": [ADD]}),
        (
            reasoned("q", "a"),
            {"tokenizer__chat_template": FORGETFUL + "{{ '<think></think>' if add_generation_prompt and not think }}"},
            "q",
        ),
    ],
    ids=[
        "format",
        "system",
        "fixed instruction",
        "plain format",
        "plain",
        "input",
        "two fields",
        "tools",
        "switched on",
    ],
)
def test_training_samples_and_generate_have_one_prompt(recipe, scripted, cli, row, options, given):
    is_text = isinstance(given, str)
    samples = {"prompts": [given if is_text else {"row": given}]}
    (trained,) = train_on(recipe, row, **options, callbacks__sample_text=samples)
    result = cli("generate", "run", *(("--prompt", given) if is_text else ("--row", json.dumps(given))))
    assert (result.status, result.err) == (0, "")
    assert scripted.prompts == [trained] * 3


def test_a_format_of_plain_text_is_filled_up_to_its_last_field(recipe, scripted, cli, tokenizer):
    train_on(recipe, {"q": "q", "a": "a"}, dataset__format={"text": "{{Q}}: {q}\nA:{a}."})
    assert (
        cli("generate", "run", "--prompt", "why").status == cli("generate", "run", "--row", '{"q": "why"}').status == 0
    )
    assert scripted.prompts == [tokenizer.encode("{Q}: why\nA:")] * 2


def test_a_text_that_cannot_fill_the_format_is_warned_of(recipe, scripted, cli):
    train_on(recipe, {"body": "q", "paper": "P", "title": "a"}, dataset__format=HEADLINES | {"system": "For {paper}."})
    assert "`format` needs paper" in cli("generate", "run", "--prompt", "q").err


def test_a_chat_leaves_out_earlier_reasoning_as_training_did(recipe, scripted, cli, monkeypatch):
    trained = train_on(recipe, reasoned(*"qarb"), tokenizer__chat_template=FORGETFUL)
    scripted.replies = ["<think>why a</think>a"]
    monkeypatch.setattr("sys.stdin", io.StringIO("q\nr\n"))
    assert cli("generate", "run").out == "<think>why a</think>a\na\n" and scripted.prompts == trained


@pytest.fixture(scope="module")
def calling(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calling") / "run"
    return folder, train_on(recipe, WITH_TOOLS, folder)


@pytest.mark.parametrize(
    "content",
    [[ADD], {"tools": [{"type": "function", "function": ADD}]}, ADD],
    ids=["list", "request", "one"],
)
def test_a_chat_with_tools_shows_calls_takes_results_and_follows_training(calling, scripted, cli, monkeypatch, content):
    folder, trained = calling
    Path("tools.json").write_text(json.dumps(content, indent=2), encoding="utf-16")
    scripted.replies = [f"{CALL}\n{CALL}", "a", "b"]
    monkeypatch.setattr("sys.stdin", io.StringIO("q\n3\n4\nr\n"))
    result = cli("generate", folder, "--tools", "tools.json")
    assert result.out == f"{CALL}\n{CALL}\na\nb\n" and "The model has called add, add." in result.err
    assert scripted.prompts == trained


def test_control_tokens_of_a_call_are_shown_and_others_are_not(recipe, scripted, cli):
    template = FORGETFUL.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}<|endoftext|>{{ c.function | tojson }}{% endfor %}",
    )
    train_on(recipe, {"messages": chat("q", "a")}, tokenizer__chat_template=template)
    scripted.replies = ['<|im_start|><|endoftext|>{"name": "add", "arguments": {}}']
    assert cli("generate", "run", "--prompt", "q").out == '<|endoftext|>{"name": "add", "arguments": {}}\n'


def test_a_prompt_without_the_tools_of_training_is_warned_of(calling, scripted, cli):
    assert "offered tools, and this prompt offers none" in cli("generate", calling[0], "--prompt", "q").err


@pytest.mark.parametrize(
    ("words", "content", "cause"),
    [
        (["--tools", "absent.json"], "", "absent.json cannot be read"),
        (["--tools", "tools.json"], "[]", "tools.json has no tools"),
        (["--tools", "tools.json"], '[{"name": "a"},\n{"title": "b"}]', "tools.json:2: this is no tool"),
        (["--tools", "tools.json"], "- name: add", "tools.json:1"),
        (["--tools", "tools.json", "--plain"], "[]", "--tools has no place in plain text"),
        (["--row", "[]"], "", "--row must be an object"),
        (["--row", '{"title": "q"}'], "", "no known shape"),
        (["--row", "{}", "--prompt", "q"], "", "Give one of the two"),
    ],
)
def test_bad_tools_and_rows_end_with_status_2(calling, cli, words, content, cause):
    Path("tools.json").write_text(content)
    result = cli("generate", calling[0], *words, *["--prompt", "q"] * ("--row" not in words))
    assert (result.status, result.out) == (2, "") and cause in result.err


def test_tools_that_the_template_would_leave_out_are_refused(recipe, cli):
    train_on(recipe, {"messages": chat("q", "a")}, tokenizer__chat_template=FORGETFUL)
    Path("tools.json").write_text(json.dumps([ADD]))
    result = cli("generate", "run", "--prompt", "q", "--tools", "tools.json")
    assert result.status == 2 and "ignores `tools`" in result.err
