import pytest
import torch
from transformers import AutoModelForCausalLM

import recipe_engine
from recipe_components.generation.decoding import Decoder
from recipe_components.lm import Completion
from tests.helpers import chat, write_jsonl

TAUGHT = [("one", "1"), ("two", "22"), ("three?", "333"), ("number four", "4444")]
# The first two are taught, and the third with another answer.
ASKED = [*TAUGHT[:2], ("three?", "3"), ("something else", "none")]


@pytest.fixture(scope="session")
def asked(tmp_path_factory):
    rows = [{"id": number, "question": question, "answer": answer} for number, (question, answer) in enumerate(ASKED)]
    return write_jsonl(tmp_path_factory.mktemp("asked") / "asked.jsonl", rows)


@pytest.fixture(scope="session")
def learned(recipe, asked, tmp_path_factory):
    """The folder of a run that has learned four answers by heart."""
    folder = tmp_path_factory.mktemp("learned")
    rows = write_jsonl(folder / "rows.jsonl", [{"messages": chat(*pair)} for pair in TAUGHT])
    steps = {"max_steps": 70, "local_batch_size": 4, "val_every_steps": 35, "ckpt_every_steps": 35}
    settings = {
        "dataset.path": rows,
        "validation_dataset.path": asked,
        "step_scheduler": steps,
        "callbacks": {"recorder": None},
    }
    settings |= {
        "evaluators.task": {"metrics": ["exact_match", "perplexity"], "max_new_tokens": 6},
        "optimizer.lr": 6e-3,
    }
    return recipe_engine.run(recipe, settings | {"output_dir": folder / "run"}).output_dir


@pytest.fixture(scope="session")
def stock_replies(tokenizer):
    """What stock transformers replies to each of `ASKED`, one at a time."""

    def replies(folder, questions=tuple(question for question, _ in ASKED), count=6):
        model, found = AutoModelForCausalLM.from_pretrained(folder), []
        for question in questions:
            text = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, tokenize=False)
            tokens = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
            stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
            new = model.generate(tokens, max_new_tokens=count, do_sample=False, eos_token_id=stop)[0, tokens.shape[1] :]
            found.append(tokenizer.decode(new, skip_special_tokens=True).lstrip())
        return found

    return replies


@pytest.fixture
def scripted(monkeypatch):
    """Stands for decoding: it keeps each prompt's text, and finishes the last of `texts` first."""

    def replies(self, requests, is_plain, shown_tokens=()):
        replies.prompts = [self.tokenizer.decode(request.inputs["input_ids"][0]) for request in requests]
        texts = replies.texts or ["a"] * len(replies.prompts)
        return reversed([(number, text, Completion([], False)) for number, text in enumerate(texts)])

    replies.texts = []
    monkeypatch.setattr(Decoder, "completions", replies)
    return replies
