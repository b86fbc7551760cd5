"""Every chat template that comes with trl, read in place, and the bundled ones, under the rule for conversations."""

import functools
import json
import random
import tracemalloc
from collections import Counter

import pytest

from recipe_components.data.chat.checks import has_words
from recipe_components.data.chat.parsing import ReplyParser
from recipe_components.data.chat.renderer import Renderer
from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.examples import BadRow, Row
from recipe_components.data.shapes import ShapeReader
from recipe_components.data.tokenized_dataset import TokenizedDataset
from recipe_components.models.chat_templates import set_chat_template
from tests.chat_rule import KINDS, TEMPLATES, Writer, can_express, conversation, faults_in, tokenizer_for, verdict
from tests.helpers import chat

BUNDLED = {name: set_chat_template(tokenizer_for(None), name).chat_template for name in ("chatml", "plain")}
EVERY = TEMPLATES | BUNDLED


@functools.cache
def encoder_for(name):
    return TokenizedDataset(tokenizer_for(EVERY[name])).encoder


def judged(name, row):
    tokenizer = tokenizer_for(EVERY[name])
    ((examples, *_),), tally = encoder_for(name).encode([Row(row, 0, 1)])
    if tally.bad_rows:
        return "refused", tally.causes([name]) if can_express(tokenizer, row) else []
    return verdict(examples, tally.stop_tokens, tally.warnings([name]), tokenizer, row)


@pytest.mark.parametrize("name", EVERY)
def test_each_kind_of_conversation_meets_the_rule_unless_the_template_cannot_express_it(name):
    outcomes = {kind: judged(name, row) for kind, row in KINDS.items()}
    assert {kind: faults for kind, (_, faults) in outcomes.items() if faults} == {}
    assert outcomes["one reply"][0] == "right"
    assert name not in BUNDLED or {outcome for outcome, _ in outcomes.values()} == {"right"}


def random_conversation(chance):
    writer = Writer()
    messages = [writer.says("system")] * (chance.random() < 0.3)
    form = chance.choice([None, "reasoning_content", "reasoning", "thinking", "inline"])
    most_calls = chance.choice([0, 0, 1, 2])
    for _ in range(chance.randint(1, 4)):
        messages.append(writer.says("user"))
        for calls in [chance.randint(1, most_calls) for _ in range(chance.randint(0, most_calls))] + [0]:
            reasoning = form if chance.random() < 0.7 else None
            marks = {"loss": False} if chance.random() < 0.15 else {}
            messages.append(writer.reply(reasoning, calls, not calls or chance.random() < 0.3, **marks))
            messages += writer.results(messages[-1]) if calls else []
    last = chance.choice([index for index, own in enumerate(messages) if own["role"] == "assistant"][-2:])
    messages[last].pop("loss", None)
    return writer.row(messages[: last + 1])


@pytest.mark.parametrize("seed", range(4))
def test_random_conversations_meet_the_rule_under_random_templates(seed):
    chance, outcomes = random.Random(seed), Counter()
    for _ in range(100):
        name, row = chance.choice(list(EVERY)), random_conversation(chance)
        outcome, faults = judged(name, row)
        assert not faults, (name, row)
        outcomes[outcome] += 1
    assert outcomes["right"] > 60


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda ids, labels: (ids, ids), "and have"),
        (lambda ids, labels: (ids, [*labels[:-2], -100, -100]), "does not stop"),
        (lambda ids, labels: (ids[1:], labels[1:]), "does not follow its prompt"),
        (lambda ids, labels: (ids * 2, labels * 2), "and have"),
    ],
    ids=["a request", "no stop token", "another prompt", "twice"],
)
def test_the_check_itself_finds_each_kind_of_fault(damage, fault):
    tokenizer, row = tokenizer_for(EVERY["chatml"]), KINDS["one reply"]
    (((example,), *_),), tally = encoder_for("chatml").encode([Row(row, 0, 1)])
    damaged = dict(zip(("input_ids", "labels"), damage(example["input_ids"], example["labels"]), strict=True))
    assert fault in "".join(faults_in([damaged], tally.stop_tokens, tokenizer, row, {}))


CALL = {"calls": 1, "text": False}
REPLIES = [{}, {"reasoning": "thinking"}, CALL, CALL | {"reasoning": "thinking"}, CALL | {"calls": 2}, {"calls": 1}]


@pytest.mark.parametrize("name", EVERY)
def test_a_reply_that_is_read_back_gives_the_next_prompt_of_the_row_that_it_was_trained_from(name):
    renderer = Renderer(ChatTemplate(tokenizer_for(EVERY[name]), {}))
    parser, compared = ReplyParser(renderer), 0
    for row in (conversation("user", reply, "user") for reply in REPLIES):
        request, reply, *later = ShapeReader({}, {}).read(row).content.messages
        tools, calls = row.get("tools"), reply.get("tool_calls", ())
        later = [{"role": own["role"], "content": own["content"]} for own in later[: len(calls) or 1]]
        for call in calls:
            del call["id"]
            call["function"]["arguments"] |= {"days": 3, "note": "a, b: (c)\nd", "via": ["x", {"y": "z"}]}
        try:
            (turn,) = renderer.render([request, reply], [1], tools).turns
            expected = renderer.prompt([request, reply, *later], tools)
        except BadRow:
            continue
        message, called = parser.parse(turn.completion.removesuffix(turn.stop), turn.prompt, True)
        assert called == [call["function"]["name"] for call in calls]
        assert renderer.prompt([request, message, *later], tools) == expected
        compared += 1
    assert compared >= 2
    code = 'Try [print(city="Oslo")] or {"city": 3}, and mail to=me.'
    assert parser.parse(code, "") == ({"role": "assistant", "content": code}, [])


@pytest.mark.parametrize("name", ["glm4moe", "lfm2_2_5"])
def test_a_call_that_runs_on_into_one_endless_word_keeps_its_name(name):
    """A search that began again at each letter would take hours."""
    renderer = Renderer(ChatTemplate(tokenizer_for(EVERY[name]), {}))
    request, reply, *_ = ShapeReader({}, {}).read(conversation("user", CALL)).content.messages
    (turn,) = renderer.render([request, reply], [1], None).turns
    parsed = ReplyParser(renderer).parse(f"{turn.completion.removesuffix(turn.stop)} {'a' * 10**6}", turn.prompt)
    assert parsed.called == [reply["tool_calls"][0]["function"]["name"]]


@pytest.mark.parametrize("is_ascii", [True, False])
@pytest.mark.parametrize("gap", [1, 63, 64, 65, 5000])
def test_words_are_found_in_order_however_far_apart_and_however_escaped(gap, is_ascii):
    words = ["один", "two", "三"]
    written = json.dumps(("-" * gap).join(words), ensure_ascii=is_ascii)
    assert has_words(written, " ".join(words))
    assert not has_words(written, " ".join(reversed(words))) and not has_words(written, " ".join([*words, "four"]))


def test_a_long_conversation_is_not_held_once_for_each_reply():
    renderer = Renderer(ChatTemplate(tokenizer_for(EVERY["chatml"]), {}))
    messages = chat(*(f"{number} {'x' * 5000}" for number in range(100)))
    tracemalloc.start()
    try:
        (text,) = renderer.render(messages, range(1, 100, 2), None).texts
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(text.spans) == 50 and peak < 15 * len(text.text)  # All the prompts together are 25 times as long.


def taught(name, messages, **options):
    """Return the texts of a row's examples, their labels as text, and any warning or refusal."""
    tokenizer = tokenizer_for(EVERY[name])
    ((examples, *_),), tally = TokenizedDataset(tokenizer, **options).encoder.encode(
        [Row({"messages": messages}, 0, 1)]
    )
    labels = [label for example in examples for label in example["labels"] if label != -100]
    texts = [tokenizer.decode(example["input_ids"]) for example in examples]
    return texts, tokenizer.decode(labels), " ".join(tally.warnings([name]))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "chatml"])
@pytest.mark.parametrize("text", ['Use re.sub("<think>.*?</think>", "", s).', "Split on the `</think>` tag."])
@pytest.mark.parametrize(
    ("key", "reasoning"), [({}, "keep"), ({"thinking": "Why."}, "keep"), ({"thinking": "Why."}, "drop")]
)
def test_a_reasoning_tag_that_a_reply_only_mentions_stays_text(name, text, key, reasoning):
    request, reply = chat("q", text)
    _, labels, warning = taught(name, [request, reply | key], reasoning=reasoning)
    assert text in labels and ("Why." in labels) == (bool(key) and reasoning == "keep") and not warning


def test_a_mention_that_the_template_would_cut_the_reply_at_is_refused():
    assert "skipped as bad" in taught("deepseek_r1_distill", chat("q", "Split on the `</think>` tag."))[2]


def test_reasoning_that_lacks_its_opening_tag_is_read_and_one_that_lacks_its_end_is_warned_of():
    assert taught("qwen3", chat("q", "Why.\n</think>\n\nSo."))[1:] == ("<think>\nWhy.\n</think>\n\nSo.<|im_end|>", "")
    assert "opened and never closed" in taught("qwen3", chat("q", "<think>\nI was cut"))[2]


def test_a_greeting_that_the_template_has_no_prompt_for_is_context_and_counted():
    (text,), labels, warning = taught("qwen3_5_think", chat("", "Hello!", "q", "Yes.")[1:])
    assert "Hello!" in text and "Hello!" not in labels and "Yes." in labels and "opening reply is not taught" in warning


def test_training_on_everything_keeps_the_messages_after_the_last_reply():
    messages = chat("q", "a", "Last.")
    expected = tokenizer_for(EVERY["qwen3_5_think"]).apply_chat_template(messages, tokenize=False)
    assert taught("qwen3_5_think", messages, train_on="everything")[0] == [expected]


@pytest.mark.parametrize("keeps_ids", [True, False])
@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5"])
def test_results_without_ids_are_given_to_their_calls_in_order(name, keeps_ids):
    messages = conversation("user", CALL | {"calls": 2}, {})["messages"]
    expected = taught(name, messages)
    for call, result in zip(messages[1]["tool_calls"], messages[2:4], strict=True):
        del result["tool_call_id"], result["name"]
        if not keeps_ids:
            del call["id"]
    assert taught(name, messages) == expected and "response:tool1" in expected[0][-1]
