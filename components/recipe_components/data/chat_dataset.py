"""Conversations from a JSONL file."""

import hashlib
import json
import logging
from typing import Any

from pydantic import PositiveInt

from recipe_components.data.chat_masks import ChatMasks
from recipe_components.data.encoding import encode
from recipe_components.data.examples import NOT_TAUGHT, BadRow, Example
from recipe_engine.config.values import InputPath
from recipe_engine.errors import OptionError, RecipeError

log = logging.getLogger(__name__)


class ChatDataset:
    """Rows with `messages`, or with `question` and `answer`. Only the replies and their stop tokens are taught.

    Args:
        path: A JSONL file.
        max_length: Longer examples are cut to this many tokens.
    """

    free_on_resume = ("path",)

    def __init__(self, tokenizer: Any, path: InputPath, max_length: PositiveInt | None = None) -> None:
        if tokenizer is None or not tokenizer.chat_template:
            raise OptionError("", "needs a tokenizer with a chat template. Name one in `tokenizer`.")
        masks, texts = ChatMasks(tokenizer), []
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
            try:
                if line.strip():
                    messages = _messages(json.loads(line))
                    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
                    texts.append(masks.mark(messages, replies))
            except (BadRow, ValueError) as error:
                raise RecipeError(f"{path}:{number}: {error}") from error
        whole = encode(tokenizer, texts)
        cut = [Example(input_ids=row["input_ids"][:max_length], labels=row["labels"][:max_length]) for row in whole]
        self.examples = [row for row in cut if any(label != NOT_TAUGHT for label in row["labels"])]
        if self.examples != whole:
            log.warning(f"{path}: rows are over max_length, and {len(whole) - len(self)} of them teach nothing.")
        self.fingerprint = hashlib.sha256(json.dumps(self.examples).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]


def _messages(row: Any) -> list[dict[str, Any]]:
    if "messages" in row:
        return list(row["messages"])
    if "question" in row and "answer" in row:
        return [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    raise BadRow("the row has neither messages, nor a question and an answer.")
