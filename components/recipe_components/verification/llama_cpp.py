"""Asks llama.cpp's own programs what they make of a file."""

import json
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recipe_components.verification.examples import Sample
from recipe_components.verification.scores import Scores

_HOST = "127.0.0.1"
_SECONDS = 600
# The server gives the probability of one token for each request.
_MOST_LABELS = 32


class LlamaError(Exception):
    """llama.cpp refuses the file."""


def tokenize(model: Path, text: str) -> list[int]:
    command = ["llama-tokenize", "-m", str(model), "--stdin", "--ids", "--no-bos", "--no-escape"]
    result = subprocess.run(command, input=text.encode(), capture_output=True)
    if result.returncode:
        raise _refusal(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def score(model: Path, adapter: Path | None, samples: Sequence[Sample], tokenizer: Any) -> tuple[Scores, Tensor]:
    """Score the first labels of each sample. Also return their places among all the samples' labels."""
    logprobs, best, places, start = [], [], [], 0
    with serving(model, adapter, max(len(sample.tokens) for sample in samples) + 8) as ask:
        for sample in samples:
            assert sample.positions is not None
            pairs = list(zip(sample.positions.tolist(), sample.labels.tolist(), strict=True))
            # The server cannot answer with a token that is only part of a character.
            whole = [(place, own) for place, own in enumerate(pairs, start) if "\ufffd" not in tokenizer.decode(own[1])]
            for place, (position, label) in whole[:_MOST_LABELS]:
                # The bias forces the label, and the probabilities are those from before it.
                forcing = {"n_predict": 1, "n_probs": 1, "temperature": 0, "logit_bias": [[label, 1e4]]}
                answer = ask("/completion", {"prompt": sample.tokens[: position + 1], **forcing})
                for token in answer.get("completion_probabilities", ()):
                    logprobs.append(token["logprob"])
                    best.append(token["top_logprobs"][0]["id"])
                    places.append(place)
            start += len(pairs)
    return Scores(torch.tensor(logprobs), torch.tensor(best)), torch.tensor(places, dtype=torch.long)


@contextmanager
def serving(model: Path, adapter: Path | None, context: int) -> Iterator[Callable[[str, dict[str, Any]], Any]]:
    """Run llama-server for this process alone, and give a function that posts to it."""
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port, key = probe.getsockname()[1], secrets.token_hex()
    command = ["llama-server", "-m", str(model), "--host", _HOST, "--port", str(port), "--api-key", key]
    command += ["-c", str(context), "--parallel", "1", "--cache-ram", "0", "--no-webui", "--no-warmup"]
    command += ["--lora", str(adapter)] if adapter else []

    def request(path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        with closing(HTTPConnection(_HOST, port, timeout=_SECONDS)) as connection:
            headers = {"Authorization": f"Bearer {key}"}
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            return (response := connection.getresponse()).status, response.read()

    def ask(path: str, body: dict[str, Any]) -> Any:
        try:
            status, answer = request(path, body)
        except OSError as error:
            raise LlamaError(f"llama-server has stopped answering: {error}.") from error
        if status != 200:
            raise _refusal(answer)
        return json.loads(answer)

    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + _SECONDS
            while not _is_ready(request):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise _refusal(log.read())
                time.sleep(0.05)
            yield ask
        finally:
            server.kill()


def _is_ready(request: Callable[[str], tuple[int, bytes]]) -> bool:
    with suppress(OSError):
        return request("/health")[0] == 200
    return False


def _refusal(output: bytes) -> LlamaError:
    lines = output.decode(errors="replace").splitlines() or ["no reason is given"]
    return LlamaError(f"refuses it: {next((line for line in lines if 'error' in line.lower()), lines[-1])[:300]}")
