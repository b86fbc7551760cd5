"""Every chat template that comes with trl, read in place, and the bundled ones, under the rule for conversations."""

import functools
import random
from collections import Counter

import pytest

from recipe_components.data.chat.parsing import ReplyParser
from recipe_components.data.chat.renderer import Renderer
from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.examples import BadRow, Row
from recipe_components.data.shapes import ShapeReader
from recipe_components.data.tokenized_dataset import TokenizedDataset
from recipe_components.models.chat_templates import set_chat_template
from tests.chat_rule import KINDS, TEMPLATES, Writer, can_express, conversation, faults_in, tokenizer_for, verdict

BUNDLED = {name: set_chat_template(tokenizer_for(None), name).chat_template for name in ("chatml", "plain")}
EVERY = TEMPLATES | BUNDLED


@functools.cache
def encoder_for(name):
    return TokenizedDataset(tokenizer_for(EVERY[name])).encoder


def judged(name, row):
    tokenizer = tokenizer_for(EVERY[name])
    ((examples, _),), tally = encoder_for(name).encode([Row(row, 0, 1)])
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
    (((example,), _),), tally = encoder_for("chatml").encode([Row(row, 0, 1)])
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
            call["function"]["arguments"] |= {"days": 3, "note": "a, b: (c)\nd"}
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
