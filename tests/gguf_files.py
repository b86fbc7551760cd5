"""GGUF files of tiny models, made by llama-quantize from our own export in fp32, and read by stock transformers."""

import subprocess
from types import SimpleNamespace

import torch
from gguf import GGUFReader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from recipe_components.models import ByteTokenizer
from tests.helpers import require_program


def gguf_contents(model, tokenizer):
    """Return the metadata and the tensors that our export would write for a model, without a run to export."""
    from recipe_components.export.gguf.families import model_metadata
    from recipe_components.export.gguf.rope import rope_tensors
    from recipe_components.export.gguf.tensors import parts_of
    from recipe_components.export.gguf.vocabulary import vocabulary_metadata

    weights, config, stops = model.state_dict(keep_vars=True), model.config, [tokenizer.eos_token_id]
    prompting = SimpleNamespace(is_plain=lambda tokenizer: True)
    run = SimpleNamespace(tokenizer=tokenizer, prompting=prompting, stop_tokens=stops, data_stop_tokens=stops)
    tensors = rope_tensors(config) | {name: part.of(weights) for name, part in parts_of(weights, config).items()}
    return model_metadata(config) | vocabulary_metadata(run, config.vocab_size), tensors


def quantize_to_gguf(folder, kind, to):
    from recipe_components.export.gguf.writing import write_gguf

    require_program("llama-quantize")
    to.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(folder) if (folder / "tokenizer.json").exists() else ByteTokenizer()
    draft, path = to / "draft", to / "model.gguf"
    write_gguf(draft, *gguf_contents(AutoModelForCausalLM.from_pretrained(folder), tokenizer), "f32")
    name = kind.removeprefix("gguf_").removesuffix("_moe").upper()
    subprocess.run(["llama-quantize", draft, path, name, "1"], check=True, capture_output=True)
    draft.unlink()
    return path


def read_gguf(path):
    """transformers unpacks it with the gguf package. Its config misses two things about Qwen3's experts."""
    config = AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    if config.model_type == "qwen3_moe":
        config.moe_intermediate_size = GGUFReader(path).fields["qwen3moe.expert_feed_forward_length"].contents()
        config.norm_topk_prob = True
    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, config=config, dtype=torch.float32)
