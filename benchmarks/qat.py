"""Validation loss after 4-bit quantization: training for it, beside plain fine-tuning and then quantizing.

Stock transformers loads and scores every model. Further arguments are overrides for both runs.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from measuring import RECIPE_RUN, measure, print_table, read_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, TorchAoConfig

from recipe_components.quantization.qat import quantization_config

MODEL, GROUP_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 32
COMMON = [
    "evaluators=null",
    f"model.pretrained_model_name_or_path={MODEL}",
    "optimizer.lr=1e-4",
    "step_scheduler={global_batch_size: 8, local_batch_size: 4, max_steps: 30}",
    *(f"{slot}=null" for slot in ("peft", "swap", "checkpoint", "validation_dataset")),
    "step_scheduler.val_every_steps=null",
    "step_scheduler.ckpt_every_steps=null",
]


@torch.no_grad()
def answer_loss(source: Path | str, rows: list[dict[str, Any]], **options: Any) -> str:
    """The mean over the tokens of all answers."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, device_map="cpu", **options)
    total = count = 0.0
    for row in rows:
        asked = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        answer = tokenizer.encode(row["answer"] + tokenizer.eos_token, add_special_tokens=False)
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += float(model(input_ids=torch.tensor([prompt + answer]), labels=labels).loss) * len(answer)
        count += len(answer)
    return f"{total / count:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True, help="GSM8K's rows, as JSONL")
    parser.add_argument("--validation", type=Path, required=True)
    parser.add_argument("--validation-rows", type=int, default=40)
    parser.add_argument("--folder", type=Path, required=True)
    arguments, overrides = parser.parse_known_args()
    rows = read_rows(arguments.validation)[: arguments.validation_rows]

    def trained(name: str, *own: str) -> Path:
        folder = arguments.folder / name
        places = [f"dataset.path={arguments.train}", f"output_dir={folder}"]
        measure([*RECIPE_RUN, "llama_sft", *COMMON, *places, *own, *overrides], folder)
        return folder / "model"

    def before_and_after(name: str, source: Path | str) -> dict[str, str]:
        rounding = TorchAoConfig(quantization_config("int4_weights", GROUP_SIZE))
        after = answer_loss(source, rows, quantization_config=rounding)
        return {"Model": name, "fp32": answer_loss(source, rows), "int4": after}

    plain, aware = trained("plain"), trained("qat", f"qat.group_size={GROUP_SIZE}")
    table = [before_and_after("As published", MODEL), before_and_after("Fine-tuned, then quantized", plain)]
    print_table([*table, {"Model": "QAT", "fp32": "", "int4": answer_loss(aware, rows)}])


if __name__ == "__main__":
    main()
