"""Checks that a request becomes the same tokens as in the run, and that a reply stops where it did."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from recipe_components.data.chat.marks import ANSWERING, ASKING, RETURNING, TOOLS, calling, mark
from recipe_components.data.chat.template import ChatTemplate
from recipe_components.export.modelfile import MODELFILE, has_modelfile, modelfile
from recipe_components.export.trained import Trained
from recipe_components.verification.examples import AWKWARD_TEXT
from recipe_components.verification.findings import Findings
from recipe_engine.errors import some

_SYSTEM = {"role": "system", "content": mark("system")}
_CONVERSATIONS = (
    ([ASKING], None, True),
    ([_SYSTEM, ASKING, ANSWERING, ASKING], None, True),
    ([ASKING, calling(), RETURNING], TOOLS, True),
)


def check_template(findings: Findings, trained: Trained, tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        return findings.add("FAILED", "template", "it has no chat template, and the run had one.")
    own, found = (
        [ChatTemplate(reader, trained.prompting.variables).tried(*asked) for asked in _CONVERSATIONS]
        for reader in (trained.tokenizer, tokenizer)
    )
    if found != own and found[:-1] == own[:-1] and not trained.prompting.style.has_tools:
        return findings.add("warning", "template", "words tool calls otherwise than the run's.")
    problem = "its chat template words a conversation otherwise than the run's." if found != own else None
    findings.judge("template", problem, "words conversations as the run's does.")


def check_tokens(findings: Findings, trained: Trained, tokenizer: Any, texts: Sequence[str]) -> None:
    own = trained.tokenizer
    if differing := [text for text in (*texts, AWKWARD_TEXT) if tokenizer.encode(text) != own.encode(text)]:
        problem = f"its tokenizer gives other tokens than the run's, as for {differing[0][:60]!r}."
    else:
        problem = "its tokenizer has another vocabulary." if tokenizer.get_vocab() != own.get_vocab() else ""
    findings.judge("tokens", problem, "the prompts have the run's tokens.")


def check_stops(findings: Findings, trained: Trained, needed: Collection[int], found: Collection[int]) -> None:
    def shown(tokens: Collection[int]) -> str:
        return some((trained.tokenizer.decode([token]) or str(token) for token in tokens), 5) or "no token"

    missing = [token for token in needed if token not in found]
    problem = f"replies would not stop at {shown(missing)}, as the run's do." if missing else None
    if further := [token for token in found if token not in trained.stop_tokens]:
        problem = problem or f"replies would stop at {shown(further)}, and the run's do not."
    findings.judge("stop tokens", problem, f"replies stop at {shown(found)}.")


def check_modelfile(findings: Findings, trained: Trained, folder: Path, model: str, adapter: str | None) -> None:
    """A user may well change its other lines."""
    if not has_modelfile(trained):
        return
    if not (path := folder / MODELFILE).is_file():
        return findings.add("warning", MODELFILE, "there is none, so Ollama would guess at the chat template.")
    text, (own, _) = path.read_text(encoding="utf-8", errors="replace"), modelfile(trained, model, adapter)
    needed = re.findall(r'^TEMPLATE """.*?"""$|^(?:FROM|ADAPTER|PARAMETER stop) [^\n]*', own, re.MULTILINE | re.DOTALL)
    lacking = [line.split('"""')[0].strip() for line in needed if f"\n{line}\n" not in f"\n{text}\n"]
    problem = f"it lacks these lines as the export wrote them: {some(lacking)}." if lacking else None
    findings.judge(MODELFILE, problem, "has the run's template and stop tokens.")
