"""GRPO at a tiny size, and the same in a plain PyTorch loop over single replies."""

import copy
import functools
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipe_components.models import ByteTokenizer
from tests.helpers import chat, read_jsonl
from tests.pairs import OPTIMIZER

GRPO, PROMPTS = "recipe_components.objectives.GRPO", "recipe_components.data.PromptDataset"
GROUP_SIZE, MAX_NEW_TOKENS, TEMPERATURE, WEIGHT = 4, 6, 0.7, 0.5
STOPS = [2, *range(200, 240)]
# The first group of each step has a gradient. One ties, and in one no reward applies to any reply that ends oddly.
ROWS = [
    {"question": question, "kind": kind}
    for question, kind in (
        ("Is it on?", "usual"),
        ("And the fan?", "tied"),
        ("Count.", "partial"),
        ("A longer request than the others are.", "usual"),
        ("Hi", "usual"),
        ("Bye", "partial"),
        ("Is it off?", "usual"),
    )
]
CASES = {
    "usual": {},
    "clipped": {"epsilon": 0.02, "epsilon_high": 0.04, "delta": 1.03, "scale_rewards": False, "updates": 3},
    "sequence": {"importance_sampling_level": "sequence", "epsilon": 0.02, "beta": 0.5, "updates": 2},
    "masked": {"mask_truncated_completions": True, "beta": 0.3, "updates": 2},
}


@functools.cache
def talking_model(folder):
    """A copy of a saved model whose replies end soon. Its other settings for generation must not reach a rollout."""
    shutil.copytree(folder, copied := folder.with_name(f"{folder.name}_talking"))
    settings = {"eos_token_id": STOPS, "do_sample": True, "top_k": 1, "repetition_penalty": 5.0}
    (copied / "generation_config.json").write_text(json.dumps(settings))
    return copied


def _applies(kind, tokens):
    return kind != "partial" or tokens[-1] % 2 == 0


def evens(completion_ids, kind, **others):
    shares = (
        0.1 if own == "tied" else sum(token % 2 == 0 for token in ids) / len(ids)
        for ids, own in zip(completion_ids, kind, strict=True)
    )
    return [share if _applies(own, ids) else None for share, own, ids in zip(shares, kind, completion_ids, strict=True)]


def brief(completion_ids, kind):
    return [-len(ids) / 7 if own == "usual" else None for ids, own in zip(completion_ids, kind, strict=True)]


def noted(question, completion_ids, **others):
    """Applies to nothing, and keeps what was drawn."""
    if name := os.environ.get("DRAWN_REPLIES"):
        with Path(name).open("a") as file:
            print(json.dumps(list(zip(question, completion_ids, strict=True))), file=file)
    return [None] * len(question)


def learning(model, name="usual", size=4, **options):
    """Overrides for the `recipe` fixture."""
    options = CASES[name] | options
    rewards = {own: f"tests.groups.{own}" for own in ("evens", "brief", "noted")}
    sampling = {"group_size": GROUP_SIZE, "max_new_tokens": MAX_NEW_TOKENS, "temperature": TEMPERATURE}
    return {
        "model.pretrained_model_name_or_path": str(talking_model(model)),
        "step_scheduler": {"updates_per_batch": options.pop("updates", 1), "global_batch_size": size, "max_steps": 4},
        "objective": {"_target_": GRPO, **options},
        "dataset.rows": ROWS,
        "rollouts": {"rewards": rewards, "reward_weights": {"brief": WEIGHT}, **sampling},
        "optimizer": OPTIMIZER,
    }


def drawn_in(work, file):
    """Return a run, and for each of its sets of rollouts every reply's question and tokens."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRAWN_REPLIES", str(file))
        return work(), read_jsonl(file)


def prompt_of(question):
    return ByteTokenizer().apply_chat_template(chat(question), add_generation_prompt=True, return_dict=False)


def distributions(model, question, reply):
    prompt = prompt_of(question)
    return (model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE).log_softmax(1)


def logprobs(model, question, reply):
    return distributions(model, question, reply)[range(len(reply)), reply]


def rewards_of(replies):
    kinds = [next(row["kind"] for row in ROWS if row["question"] == question) for question, _ in replies]
    tokens = [reply for _, reply in replies]
    pairs = zip(evens(tokens, kinds), brief(tokens, kinds), strict=True)
    return torch.tensor([torch.nan if a is None else a + WEIGHT * (b or 0) for a, b in pairs], dtype=torch.float64)


def advantages_of(rewards, scales):
    found = []
    for group in rewards.split(GROUP_SIZE):
        known = group[~group.isnan()]
        found.append((group - known.mean()) / (known.std() + 1e-4 if scales and len(known) > 1 else 1))
    return torch.cat(found).nan_to_num().float()


class Expected(NamedTuple):
    weights: dict
    gradients: list
    steps: list


def plain_loop(name, folder, drawn, model=None):
    model, options = model or AutoModelForCausalLM.from_pretrained(talking_model(folder)), CASES[name]
    reference, gradients, steps = copy.deepcopy(model), [], []
    trained = {key.removeprefix("base_model.model."): own for key, own in model.named_parameters() if own.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), **OPTIMIZER)
    for step in range(4):
        if step % options.get("updates", 1) == 0:
            replies, sampler = drawn[step // options.get("updates", 1)], copy.deepcopy(model)
        metrics = _metrics_of(options, model, sampler, reference, replies)
        metrics["loss"].backward()
        gradients.append({key: own.grad.clone() for key, own in trained.items()})
        optimizer.step()
        optimizer.zero_grad()
        steps.append({key: float(torch.as_tensor(value).detach()) for key, value in metrics.items()})
    return Expected({key: own.detach() for key, own in trained.items()}, gradients, steps)


def _metrics_of(options, model, sampler, reference, replies):
    rewards, low = rewards_of(replies), options.get("epsilon", 0.2)
    losses, penalties, clipped = [], [], []
    for row, advantage in zip(replies, advantages_of(rewards, options.get("scale_rewards", True)), strict=True):
        if options.get("mask_truncated_completions") and row[1][-1] not in STOPS:
            continue
        now, then, first = logprobs(model, *row), logprobs(sampler, *row).detach(), logprobs(reference, *row).detach()
        change = now - then
        u = (change.mean().expand(len(now)) if "importance_sampling_level" in options else change).exp()
        bounded = u.clamp(1 - low, 1 + options.get("epsilon_high", low))
        gain = torch.min(u.clamp(max=options.get("delta", torch.inf)) * advantage, bounded * advantage)
        penalties.append((first - now).exp() - (first - now) - 1)
        losses.append(-gain + options.get("beta", 0) * penalties[-1])
        clipped.append((gain != u * advantage) & (advantage.abs() > 1e-6))
    drawn_from = torch.cat([distributions(sampler, *row) for row in replies])
    return {
        "loss": torch.cat(losses).mean(),
        "policy/clipped": torch.cat(clipped).float().mean(),
        "reward/mean": rewards.nanmean(),
        "rollouts/entropy": -(drawn_from.exp() * drawn_from).sum(1).mean(),
        "rollouts/reply_length": len(drawn_from) / len(replies),
        "rollouts/cut_off": sum(reply[-1] not in STOPS for _, reply in replies) / len(replies),
        "rollouts/tied": (advantages_of(rewards, False).view(-1, GROUP_SIZE).abs().amax(1) < 1e-9).float().mean(),
        **({"policy/kl": torch.cat(penalties).mean()} if options.get("beta") else {}),
    }


def assert_as_plain(weights, training, expected):
    torch.testing.assert_close(weights, expected.weights, rtol=0, atol=2e-5)
    for ours, theirs in zip(training, expected.steps, strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, abs=1e-4)
