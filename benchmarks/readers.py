"""Does each real reader give the run's own greedy replies?

It exports a run of `make run`, and puts 20 held-out requests to llama.cpp, Ollama and transformers 4. Both programs
must be on the PATH. Each server is started here, on loopback and with a store of its own.
"""

import argparse
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from measuring import HERE, RECIPE_RUN, print_table, read_rows

from recipe_engine.cli import main as recipe_run

MOST_TOKENS = 64
# Model-written, like the bundled examples. The model has not been trained on any language but English.
OTHER_LANGUAGES = [
    "Erinnere mich am Dienstag daran, die Blumen zu gießen.",
    "Mets le chauffage à 21 degrés dans la cuisine.",
    "Necesitamos 12 limones más.",
    "Напомни мне в пятницу позвонить врачу.",
    "请把卧室调到20度。",
]
IN_TRANSFORMERS = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
for messages in json.load(sys.stdin):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=int(sys.argv[2]), do_sample=False)
    print(json.dumps(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)))
"""
Conversations = list[list[dict[str, str]]]


def own_reply(run: Path, request: str) -> str:
    with redirect_stdout(io.StringIO()) as text:
        recipe_run(["generate", str(run), "--prompt", request, "--max-new-tokens", str(MOST_TOKENS)])
    return text.getvalue()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command: list[str], port: int, health: str, **options: Any) -> Iterator[Callable[..., Any]]:
    def ask(path: str, body: object = None) -> Any:
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        if (response := connection.getresponse()).status != 200:
            raise OSError(response.read().decode())
        return json.load(response)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask(health)
                    break
                time.sleep(0.2)
            yield ask
        finally:
            server.terminate()


def in_llama_cpp(files: list[object], conversations: Conversations) -> list[str]:
    port = free_port()
    command = ["llama-server", "--host", "127.0.0.1", "--port", str(port), "-c", "1024", "-m", *map(str, files)]
    with serving(command, port, "/health") as ask:
        asked = ({"messages": own, "temperature": 0, "max_tokens": MOST_TOKENS} for own in conversations)
        return [ask("/v1/chat/completions", body)["choices"][0]["message"]["content"] for body in asked]


@contextmanager
def ollama() -> Iterator[Callable[..., list[Any]]]:
    """Give a function that makes a model from a Modelfile, and returns its answers to some conversations."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        own = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}

        def chat(modelfile: Path, conversations: Conversations, **settings: Any) -> list[Any]:
            creating = ["ollama", "create", "mine", "-f", str(modelfile)]
            subprocess.run(creating, env=os.environ | own, check=True, capture_output=True)
            settings |= {"model": "mine", "stream": False}
            return [ask("/api/chat", {"messages": messages, **settings}) for messages in conversations]

        with serving(["ollama", "serve"], port, "/api/version", env=os.environ | own) as ask:
            yield chat


def in_ollama(folder: Path, conversations: Conversations) -> list[str]:
    with ollama() as chat:
        answers = chat(folder / "Modelfile", conversations, options={"num_predict": MOST_TOKENS})
    return [answer["message"]["content"] for answer in answers]


def in_transformers(python: Path, folder: Path, conversations: Conversations) -> list[str]:
    command = [str(python), "-c", IN_TRANSFORMERS, str(folder), str(MOST_TOKENS)]
    output = subprocess.check_output(command, input=json.dumps(conversations).encode())
    return list(map(json.loads, output.splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--old-python", type=Path, required=True, help="that of an environment with transformers 4")
    arguments = parser.parse_args()
    held_out = read_rows(HERE.parent / "examples/data/validation.jsonl")
    requests = [row["messages"][0]["content"] for row in held_out[:15]] + OTHER_LANGUAGES
    conversations = [[{"role": "user", "content": request}] for request in requests]
    expected = [own_reply(arguments.run, request) for request in requests]
    with tempfile.TemporaryDirectory() as scratch:
        merged, gguf, lora = (Path(scratch, name) for name in ("merged", "gguf", "lora"))
        for to, flags in {merged: "--merge", gguf: "--merge --format gguf", lora: "--format gguf --with-base"}.items():
            command = [*RECIPE_RUN, "export", arguments.run, "--to", to, "--no-verify", *flags.split()]
            subprocess.run(command, check=True, stdout=sys.stderr)
        adapted = [lora / "base.gguf", "--lora", lora / "adapter.gguf"]
        replies = {
            "f16 GGUF in llama.cpp": in_llama_cpp([gguf / "model.gguf"], conversations),
            "f16 GGUF in Ollama": in_ollama(gguf, conversations),
            "GGUF LoRA in llama.cpp": in_llama_cpp(adapted, conversations),
            "GGUF LoRA in Ollama": in_ollama(lora, conversations),
            "merged folder in Ollama": in_ollama(merged, conversations),
            "merged folder in transformers 4": in_transformers(arguments.old_python, merged, conversations),
        }
    rows = []
    for reader, found in replies.items():
        pairs = zip(requests, expected, found, strict=True)
        others = [(request, own, theirs) for request, own, theirs in pairs if own.strip() != theirs.strip()]
        rows.append({"Reader": reader, "The run's replies": f"{len(requests) - len(others)} of {len(requests)}"})
        for other in others:
            print(f"{reader}: {other}", file=sys.stderr)
    print_table(rows)


if __name__ == "__main__":
    main()
