"""Holds a data set to the rule for conversations, by the stock `apply_chat_template` alone.

Every word of a reply is a label once, after the tokens of its prompt, and nothing else is. Each reply ends in its stop
token. Run as a script, this counts how every template that comes with trl fares with every kind of conversation.
"""

import functools
import itertools
import json
import re
import tempfile
from collections import Counter
from datetime import datetime
from importlib import resources
from pathlib import Path
from unittest import mock

import tokenizers
from transformers import PreTrainedTokenizerFast

from recipe_components.data import ChatDataset
from recipe_engine import RecipeError

TEMPLATES = {
    file.name.removesuffix(".jinja"): file.read_text(encoding="utf-8")
    for file in sorted((resources.files("trl") / "chat_templates").iterdir(), key=str)
    if file.name.endswith(".jinja")
}
CONTROL = re.compile(
    r"<[|\uff5c][\w/▁]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|</?assistant>|</?s>|\[/?[A-Z_]{4,}\]"
)
# What the makers' own generation configs stop on.
STOPS = {"</s>", "<|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|call|>", "</assistant>", "<turn|>"}
STOPS |= {"<end_of_turn>", "<|tool_response>", "<|END_OF_TURN_TOKEN|>", "<|user|>", "<|observation|>"}
STOPS |= {"<|content_model_end_sampling|>", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"}
KEYS = ("reasoning_content", "reasoning", "thinking")
WORD = re.compile(r"w\d+w")


@functools.cache
def _core():
    """It joins a space to the word after it, and line breaks to each other, as real tokenizers do."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    control = sorted({"<s>", "</s>", *CONTROL.findall("".join(TEMPLATES.values()))})
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=control, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(["\n\n", " w", "\n "], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def tokenizer_for(template):
    _core().chat_template = template
    return _core()


class Writer:
    """Writes messages in which each text is a word that stands nowhere else."""

    def __init__(self):
        self.numbers, self.tools = itertools.count(), []

    def word(self):
        return f"w{next(self.numbers)}w"

    def says(self, role):
        return {"role": role, "content": f"{self.word()} {self.word()}"}

    def reply(self, reasoning=None, calls=0, text=True, **marks):
        message = {"role": "assistant", "content": f"{self.word()} {self.word()}" if text else ""} | marks
        if reasoning == "inline":
            message["content"] = f"<think>\n{self.word()}\n</think>\n\n{message['content']}"
        elif reasoning:
            message[reasoning] = self.word()
        return message | ({"tool_calls": [self._call() for _ in range(calls)]} if calls else {})

    def results(self, reply):
        calls = reply["tool_calls"]
        return [self.says("tool") | {"tool_call_id": call["id"], "name": call["function"]["name"]} for call in calls]

    def _call(self):
        name = f"tool{len(self.tools)}"
        parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
        function = {"name": name, "description": f"Looks {self.word()} up.", "parameters": parameters}
        self.tools.append({"type": "function", "function": function})
        called = {"name": name, "arguments": {"city": self.word()}}
        return {"id": f"id{len(self.tools):07}", "type": "function", "function": called}

    def row(self, messages):
        return {"messages": messages} | ({"tools": self.tools} if self.tools else {})


def conversation(*parts):
    """Each part is a role, or the options of a reply. A call is followed by its results, unless it is the last."""
    writer, messages = Writer(), []
    for number, part in enumerate(parts, 1):
        messages.append(writer.says(part) if isinstance(part, str) else writer.reply(**part))
        if "tool_calls" in messages[-1] and number < len(parts):
            messages += writer.results(messages[-1])
    return writer.row(messages)


_CALL, _KEY = {"calls": 1, "text": False}, {"reasoning": "reasoning_content"}
KINDS = {
    "one reply": conversation("user", {}),
    "a system message and three replies": conversation("system", "user", {}, "user", {}, "user", {}),
    "a reply that is turned off": conversation("user", {"loss": False}, "user", {}),
    "a request at the end": conversation("user", {}, "user"),
    "reasoning_content": conversation("user", _KEY),
    "reasoning": conversation("user", {"reasoning": "reasoning"}),
    "thinking": conversation("user", {"reasoning": "thinking"}),
    "inline reasoning": conversation("user", {"reasoning": "inline"}),
    "reasoning twice": conversation("user", _KEY, "user", _KEY),
    "inline reasoning twice": conversation("user", {"reasoning": "inline"}, "user", {"reasoning": "inline"}),
    "a call at the end": conversation("user", _CALL),
    "a call, and a later request": conversation("user", _CALL, {}, "user", {}),
    "a call, with no list of tools": {"messages": conversation("user", _CALL, {})["messages"]},
    "two replies in a row": conversation("user", {}, {}),
    "two calls in turn": conversation("system", "user", _CALL, _CALL, {}),
    "two calls at once": conversation("user", _CALL | {"calls": 2}, {}),
    "text beside a call": conversation("user", {"calls": 1}, {}),
    "reasoning before a call": conversation("user", _CALL | _KEY, _KEY, "user", _KEY),
}


class _FixedDate(datetime):
    @classmethod
    def now(cls):
        return datetime(2025, 1, 1)


def _as_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _as_json_text(message):
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | ({"tool_calls": calls} if calls else {})


def _as_key(message):
    found = re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"], re.DOTALL)
    return message | {"reasoning_content": found[1], "content": found[2]} if found else message


def _under_every_key(message):
    message = _as_key(message)
    found = next(filter(None, map(message.get, KEYS)), None)
    return message | dict.fromkeys(KEYS, found) if found else message


def stock_texts(tokenizer, messages, tools, **options):
    """Yield what the stock library makes of messages, in each form that a server might pass them in."""
    seen = []
    for forms in itertools.product(*((dict, form) for form in (_as_key, _as_json_text, _as_parts))):
        given = [functools.reduce(lambda own, form: form(own), forms, message) for message in messages]
        if given in seen:
            continue
        seen.append(given)
        try:
            with mock.patch("transformers.utils.chat_template_utils.datetime", _FixedDate):
                text = tokenizer.apply_chat_template(given, tools=tools, tokenize=False, **options)
        except Exception:
            continue
        if "{'type':" not in text and "{'city':" not in text:
            yield text


def _words(value):
    return WORD.findall(json.dumps(value))


def _is_taught(message):
    return message["role"] == "assistant" and message.get("loss", True)


def can_express(tokenizer, row):
    """Tell whether the template shows each reply, less its reasoning, and all that the model must see before it."""
    messages, tools = row["messages"], row.get("tools")
    if not (whole := "".join(stock_texts(tokenizer, list(map(_under_every_key, messages)), tools))):
        return False
    if tools and not any(word in whole for word in _words([tools, [own.get("tool_calls") for own in messages]])):
        return False
    for index, message in enumerate(messages):
        if _is_taught(message):
            seen = _words([own for own in messages[:index] if own["role"] != "assistant"])
            said = _words([_as_key(message)["content"], message.get("tool_calls")])
            prompts = stock_texts(tokenizer, messages[:index], tools, add_generation_prompt=True)
            for wanted, texts in ((seen, prompts), (said, stock_texts(tokenizer, messages[: index + 1], tools))):
                if not any(set(wanted) <= set(WORD.findall(text)) for text in texts):
                    return False
    return True


def _stop_after(tokenizer, messages, index, tools):
    """Return the first stop token that follows a reply, where it is the last message or else before the next."""
    reply, stops = messages[index], STOPS - ({"<|end|>"} if "<|return|>" in tokenizer.chat_template else set())
    following = Writer().results(reply) if "tool_calls" in reply else [{"role": "user", "content": "Go on."}]
    said = _words([_as_key(reply)["content"], reply.get("tool_calls")])
    for more in ([], [message | {"content": "Go on."} for message in following]):
        for text in stock_texts(tokenizer, messages[: index + 1] + more, tools):
            if set(said) <= set(WORD.findall(text)):
                tail = text[max(map(text.rfind, said)) :].partition("Go on.")[0]
                if stop := next((token for token in CONTROL.findall(tail) if token in stops), None):
                    return stop
                break
    return tokenizer.eos_token


@functools.cache
def _has_own_form_of_reasoning(template):
    reply = {"role": "assistant", "content": "w0w"} | dict.fromkeys(KEYS, "w1w")
    texts = stock_texts(tokenizer_for(template), [{"role": "user", "content": "w2w"}, reply], None)
    return "think>" not in template and any("w1w" in text for text in texts)


def faults_in(examples, stop_tokens, tokenizer, row, variables):
    """Yield each way in which a row's examples break the rule."""
    messages, tools, spans = row["messages"], row.get("tools"), []
    for example in examples:
        input_ids, labels, start = example["input_ids"], [*example["labels"], -100], None
        for place, label in enumerate(labels[:-1]):
            start = place if start is None and label != -100 else start
            if start is not None and (label in stop_tokens or labels[place + 1] == -100):
                spans.append(
                    (input_ids[:start], labels[start : place + 1], tokenizer.decode(labels[start : place + 1]))
                )
                start = None
    found, wanted = (
        Counter(WORD.findall(" ".join(text for *_, text in spans))),
        Counter(_words(list(filter(_is_taught, messages)))),
    )
    if found != wanted:
        yield f"the labels lack {list(wanted - found)}, and have {list(found - wanted)} too"
        return
    if len(spans) != sum(map(_is_taught, messages)):
        yield f"there are {len(spans)} stretches of labels"
        return
    for index, message in enumerate(messages):
        if _is_taught(message):
            before, tokens, text = next(span for span in spans if _words(message)[0] in span[2])
            prompts = stock_texts(tokenizer, messages[:index], tools, add_generation_prompt=True, **variables)
            if not any(before == tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts):
                yield f"{text!r} does not follow its prompt, but {tokenizer.decode(before)[-80:]!r}"
            stop = tokenizer.convert_tokens_to_ids(_stop_after(tokenizer, messages, index, tools))
            if tokens[-1] != stop or stop not in stop_tokens:
                yield f"{text!r} does not stop just at {tokenizer.decode(stop)}"
            whole = tokenizer.decode(before).rpartition(_words(messages[:index])[-1])[2] + text
            if whole.count("<think>") > whole.count("</think>") or whole.count("</think>") > 1:
                yield f"{whole!r} does not close its reasoning once"
            if "<think>" in text and _has_own_form_of_reasoning(tokenizer.chat_template):
                yield f"{text!r} does not have its reasoning in the template's form"


def outcome(template, row, folder):
    """Return "right", "warned", "refused", "wrongly refused" or "wrong", and the details."""
    tokenizer, path = tokenizer_for(template), Path(folder, "row.jsonl")
    path.write_text(json.dumps(row))
    try:
        dataset = ChatDataset(path, tokenizer=tokenizer, cache_dir=Path(folder, "cache"), num_workers=1)
    except RecipeError as error:
        return "wrongly refused" if can_express(tokenizer, row) else "refused", error.problems[:1]
    return verdict(list(dataset), dataset.stop_tokens, dataset.warnings, tokenizer, row)


def verdict(examples, stop_tokens, warnings, tokenizer, row):
    """A warning may name a variable that the template is to be given in use."""
    switches = re.findall(r"template_variables: \{(\w+): true\}", " ".join(warnings))
    faults = list(faults_in(examples, stop_tokens, tokenizer, row, dict.fromkeys(switches, True)))
    return "warned" if warnings else "wrong" if faults else "right", faults


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pairs = itertools.product(TEMPLATES.values(), KINDS.values())
        counts = Counter(outcome(template, row, scratch)[0] for template, row in pairs)
    print(f"{len(TEMPLATES)} templates and {len(KINDS)} kinds of conversation: {dict(counts)}")
