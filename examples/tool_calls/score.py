"""Prints the share of held-out requests that a run's result and its base answer with the right call.

It uses stock transformers and peft alone, so it also shows that the result calls tools outside recipe-run.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer


def calls_in(reply: str) -> list[Any]:
    try:
        return [json.loads(call) for call in re.findall(r"<tool_call>(.*?)</tool_call>", reply, re.DOTALL)]
    except ValueError:
        return []


def count_right(model: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> int:
    requests = [row["messages"][:-1] for row in rows]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(requests, tools=rows[0]["tools"], **options)
    tokens = model.generate(**inputs, max_new_tokens=48, do_sample=False)
    replies = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    wanted = ([call["function"] for call in row["messages"][-1]["tool_calls"]] for row in rows)
    return sum(calls_in(reply) == calls for reply, calls in zip(replies, wanted, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a run of recipes/tool_calls.yaml")
    if not (result := parser.parse_args().run / "model").is_dir():
        parser.error(f"{result} does not exist. Name the folder of a finished run.")
    rows = list(map(json.loads, Path(__file__).with_name("validation.jsonl").read_bytes().splitlines()))
    tokenizer = AutoTokenizer.from_pretrained(result, padding_side="left")
    model = AutoPeftModelForCausalLM.from_pretrained(result, dtype="float32")
    with model.disable_adapter():
        print(f"base: {count_right(model, tokenizer, rows)} of {len(rows)} right")
    print(f"trained: {count_right(model, tokenizer, rows)} of {len(rows)} right")


if __name__ == "__main__":
    main()
