import json
import os
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from recipe_engine.assemble import Assembler

ROOT = Path(__file__).parent.parent
RELEASE = ROOT / "tests/fixtures/release_0_1_0"

_SMALL = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 4, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA_LIKE = _SMALL | {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_SOFT_CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
ARCHITECTURES = {
    "llama": _LLAMA_LIKE | {"tie_word_embeddings": True},
    "qwen3": _LLAMA_LIKE | {"head_dim": 8},
    "gemma2": _LLAMA_LIKE | {"head_dim": 8, "sliding_window": 16, "query_pre_attn_scalar": 1} | _SOFT_CAPS,
    "mistral": _LLAMA_LIKE | {"sliding_window": 11},
    "mixtral": _LLAMA_LIKE | {"num_local_experts": 12, "num_experts_per_tok": 2},
    "gpt2": _SMALL | {"n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bloom": _SMALL | {"n_head": 4},
}
# Each does one thing that a shortcut must follow or give way to.
ODD_ARCHITECTURES = {
    "qwen2": _LLAMA_LIKE,
    "phi": _LLAMA_LIKE,
    "cohere": _LLAMA_LIKE | {"logit_scale": 0.3},
    "granite": _LLAMA_LIKE | {"logits_scaling": 4.0, "attention_multiplier": 0.7},
    "gemma3_text": _LLAMA_LIKE | {"head_dim": 8, "sliding_window": 9},
    "gpt_oss": _LLAMA_LIKE | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": _LLAMA_LIKE | {"head_dim": 8, "attention_chunk_size": 16, "intermediate_size_mlp": 48},
    "lfm2": _LLAMA_LIKE | {"layer_types": ["conv", "full_attention"] * 2},
}
# Of these, a name need not be the model's type.
OTHER_MODELS = {
    "apertus": _LLAMA_LIKE,
    "mistral3": {
        "text_config": _LLAMA_LIKE | {"model_type": "mistral", "head_dim": 8},
        "vision_config": {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
        | {"num_attention_heads": 2, "head_dim": 8},
    },
    "biased": _LLAMA_LIKE
    | {"model_type": "llama", "num_hidden_layers": 2, "num_key_value_heads": 4, "intermediate_size": 96}
    | {"attention_bias": True, "mlp_bias": True},
    "one_key_head": _LLAMA_LIKE | {"model_type": "llama", "num_key_value_heads": 1},
    "deepseek_v3": _LLAMA_LIKE
    | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 16, "n_routed_experts": 8}
    | {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "q_lora_rank": 12, "kv_lora_rank": 12}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6},
}


_DIAGNOSTICS = "activation_stats parameter_stats step_times flops energy memory_use trace nvtx save_batches"
EVERY_DIAGNOSTIC = {name: {"steps": [2, 3]} for name in _DIAGNOSTICS.split()}
about_the_cpu = pytest.mark.skipif("config.getoption('device') != 'cpu'", reason="it is about a CPU and its disk store")


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def chat(*contents):
    """Messages that alternate between user and assistant."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def assert_identical(actual, expected):
    assert expected
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_gradients(actual, expected):
    """Each differs by no more than the rounding of sums as large as its own largest entry."""
    assert expected and actual.keys() == expected.keys()
    for name, own in expected.items():
        torch.testing.assert_close(
            actual[name], own, rtol=0, atol=1e-4 * float(own.abs().max()), msg=lambda text, name=name: f"{name}: {text}"
        )


def folder_contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def tokenize_by_hand(tokenizer, question, answer):
    """Input ids and labels under ChatML, without our data code."""
    prompt = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True, tokenize=False)
    asked, answered, after = (
        tokenizer.encode(text, add_special_tokens=False) for text in (prompt, f"{answer}<|im_end|>", "\n")
    )
    return torch.tensor([asked + answered + after]), torch.tensor(
        [[-100] * len(asked) + answered + [-100] * len(after)]
    )


def gradients_of(model):
    named = model.named_parameters()
    return {name.removeprefix("base_model.model."): value.grad for name, value in named if value.grad is not None}


def stock_loss(model, examples):
    """The mean over taught tokens, from one forward pass for each example and transformers' own loss."""
    counts = [int((labels[:, 1:] != -100).sum()) for _, labels in examples]
    losses = [model(input_ids=input_ids, labels=labels).loss for input_ids, labels in examples]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def chatml(*contents, untaught=()):
    """What `chat(*contents)` must become under ChatML, with the taught text between ⟦ and ⟧."""
    turns = []
    for index, message in enumerate(chat(*contents)):
        body = f"{message['content']}<|im_end|>"
        turns.append(
            f"<|im_start|>{message['role']}\n" + (f"⟦{body}⟧" if index % 2 and index not in untaught else body) + "\n"
        )
    return "".join(turns)


def random_text(chance, extra=()):
    """Never blank, and full of what readers and masks trip on."""
    pieces = [*"ab ,;|\t\n\"'\\{}[]:#é中🙂\u2028", "null", "007", "\n\n", *extra]
    before, after = ("".join(chance.choices(pieces, k=chance.randint(0, 6))) for _ in range(2))
    return before + chance.choice("xyz") + after


def swap_of(trained):
    return next(member for member in trained.run.callbacks.members if type(member).__name__ == "LayerSwap")


def assert_same_run(resumed, unbroken):
    assert_identical(resumed.weights, unbroken.weights)
    for split, keys in (
        ("training", ("step", "epoch", "loss", "lr", "grad_norm")),
        ("validation", ("step", "val_loss")),
    ):
        ours, theirs = ([[line[key] for key in keys] for line in getattr(run, split)] for run in (resumed, unbroken))
        assert ours == theirs
    assert resumed.summary == unbroken.summary


@contextmanager
def saved_as_by_the_first_release():
    """Its checkpoints hold no state of the kernels."""
    usual = Assembler.stateful
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Assembler, "stateful", lambda parts: {k: v for k, v in usual(parts).items() if k != "kernels"})
        yield


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def target(name, **options):
    """A node for an optimizer: one of ours by its name, or any by its path."""
    return {"_target_": name if "." in name else f"recipe_components.optim.{name}", **options}


def later(name, **options):
    return target(name, _partial_=True, **options)


def mixture(members, **options):
    return {"_target_": "recipe_components.data.Mixture", "datasets": members, **options}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kept_steps(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in Path(folder).glob("checkpoints/step_*"))


# ChatML that writes only the last reply's reasoning, as the templates of reasoning models do.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content and loop.last }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def reasoned(*contents):
    """A row in which each reply has reasoning: "why" and its own text."""
    messages = chat(*contents)
    return {
        "messages": [own | {"thinking": f"why {own['content']}"} if at % 2 else own for at, own in enumerate(messages)]
    }


def require_program(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def edit_json(path, **changes):
    """Set keys of a JSON file, and remove those that are given as `...`."""
    document = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in document.items() if value is not ...}))


def result_weights(folder):
    (path,) = Path(folder, "model").glob("*.safetensors")
    return load_file(path)
