"""The features that `mixes.py` mixes, and the recipe that they change."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from pairwise import Mix

# With a large eps, Adam's update follows the gradient's size, so a gradient that is wrong by any factor shows.
_ADAM = {"lr": 0.1, "eps": 0.1}
_INNER = {"_target_": "torch.optim.AdamW", "_partial_": True, **_ADAM}
_OURS = "recipe_components.optim"
STEPS, ROWS = 3, 6
# The overrides of each value. The first of each feature is the plain one.
FEATURES: dict[str, dict[str, dict[str, Any]]] = {
    "precision": {name: {"precision": name} for name in ("fp32", "bf16", "fp16")},
    "adapter": {
        "none": {},
        "lora": {"peft.rank": 4},
        "dora": {"peft.rank": 4, "peft.use_dora": True},
        "frozen": {"transforms.freeze.patterns": ["layers.0", "post_attention_layernorm", "k_proj"]},
    },
    "quantization": {
        "none": {},
        "nf4": {"quantization.quant_type": "nf4"},
        "int8": {"quantization.quant_type": "int8"},
        "qat": {"qat": {"scheme": "int4_weights", "group_size": 16, "export_quantized": False}},
        "fp8": {"fp8.recipe_name": "tensorwise"},
    },
    "swap": {
        "none": {},
        "host": {"swap.store": "host"},
        "disk": {"swap.store": "disk", "swap.prefetch": 1},
        "activations": {"swap.offload_activations": True, "swap.prefetch": 0},
    },
    "recomputation": {
        "none": {},
        "blocks": {"activation_checkpointing": True},
        "mlp": {"activation_checkpointing.modules": ["mlp"]},
    },
    "packing": {
        "padded": {"objective.attention_per_example": False, "objective.share_prefixes": False},
        "rows": {},
        "packs": {"dataloader.pack_length": 96},
    },
    "ranks": {
        "one": {},
        "replicas": {"distributed.dp_replicate_size": 2},
        "shards": {"distributed.dp_shard_size": 2},
        "tensor": {"distributed.tp_size": 2},
        "pipeline": {"distributed.pp_size": 2},
        "context": {"distributed.cp_size": 2},
    },
    "optimizer": {
        "adamw": {"optimizer": _ADAM},
        "muon": {"optimizer": {"_target_": f"{_OURS}.Muon", "lr": 0.01, "scalar_optimizer": "adamw", "eps": 0.01}},
        "8bit": {"optimizer": {"_target_": "bitsandbytes.optim.AdamW8bit", "min_8bit_size": 256, **_ADAM}},
        "schedule_free": {"optimizer": {"_target_": "pytorch_optimizer.ScheduleFreeAdamW", **_ADAM}},
        "kahan": {"optimizer": {"_target_": f"{_OURS}.KahanSummation", "inner": _INNER}},
        # Each micro-batch is a step of its own, so only a step of one can be the same in packs as in rows.
        "release": {
            "optimizer": {"_target_": f"{_OURS}.GradientRelease", "inner": _INNER},
            "clip_grad_norm": None,
            "step_scheduler.local_batch_size": ROWS,
        },
    },
    "resume": {"none": {}, "stopped": {}},
}
# Further keys of a mix, for the runs that it is compared with.
_VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "steps": {"one_step": {"step_scheduler.max_steps": 1}},
    "update": {"no_update": {"optimizer.lr": 0.0}},
    "fault": {"lost_example": {"dataset.max_rows": ROWS - 1}},
}
_ALL = FEATURES | _VARIANTS


def name_of(mix: Mix) -> str:
    return "-".join(mix[key] for key in _ALL if key in mix)


def overrides_of(mix: Mix) -> dict[str, Any]:
    return {key: item for own in _ALL if own in mix for key, item in _ALL[own][mix[own]].items()}


def depends_on_the_model(mix: Mix) -> bool:
    """Swap takes an optimizer that is not torch's only if freezing leaves it no matrix to train.

    That takes the model's names, so it is said before the weights load, and not by `check`.
    """
    return mix["adapter"] == "frozen" and mix["swap"] != "none" and mix["optimizer"] != "adamw"


def write_inputs(folder: Path, recipe: Path) -> None:
    """Write a tiny Llama, its data, and the recipe to which a mix's overrides are added."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        for parameter in model.parameters():  # So that no two norms are alike.
            parameter += 0.05 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder / "base")
    words = ["seven", "A BIG DOG", "3.14159", "quickly, why?", "[x|y]", "JUMP_OFF&%$#@"]
    rows = [{"question": f"Say {number}.", "answer": word} for number, word in enumerate(words)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "device": "cpu",
        "model": {"pretrained_model_name_or_path": str(folder / "base")},
        "tokenizer": {"_target_": "recipe_components.models.ByteTokenizer"},
        "dataset": {"path": "rows.jsonl"},
        # A step is the whole data set, so that it has the same examples in packs as in rows.
        "step_scheduler": {"global_batch_size": ROWS, "local_batch_size": 2, "max_steps": STEPS},
        "clip_grad_norm": {"max_norm": 1.0},
        "loggers": {"console": None},
    }
    recipe.write_text(json.dumps(settings))
