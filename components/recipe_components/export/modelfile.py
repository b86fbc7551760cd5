"""Ollama's Modelfile. Ollama reads no Jinja, so the run's chat template is worked out again as a Go template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from recipe_components.data.chat.marks import mark
from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.examples import BadRow
from recipe_components.data.prompting import Prompting
from recipe_components.export.tokenizer_files import adds_bos
from recipe_components.export.trained import Trained
from recipe_components.models.info import ModelInfo

MODELFILE = "Modelfile"
_SYSTEM, _TURN = mark("system"), mark("turn")
_IS_LAST = "eq (len (slice $.Messages $i)) 1"


class Wording(NamedTuple):
    """What a template writes before a request in each position, before an earlier reply, and after the last request."""

    only: str
    first: str
    middle: str
    last: str
    reply: str
    end: str


def write_modelfile(trained: Trained, folder: Path, model: str, adapter: str | None = None) -> list[str]:
    """Write one for a model that writes text. Return the ways in which Ollama's prompts will not be the run's."""
    if not has_modelfile(trained):
        return []
    text, caveats = modelfile(trained, model, adapter)
    (folder / MODELFILE).write_text(text, encoding="utf-8")
    return caveats


def has_modelfile(trained: Trained) -> bool:
    is_text = trained.processor is None and trained.has_stock_tokenizer
    return is_text and ModelInfo(trained.model.module).generation_config is not None


def modelfile(trained: Trained, model: str, adapter: str | None) -> tuple[str, list[str]]:
    template, caveats = go_template(trained.tokenizer, trained.prompting)
    stops = [trained.tokenizer.decode([token]) for token in trained.stop_tokens if token < len(trained.tokenizer)]
    config = ModelInfo(trained.model.module).generation_config
    # Ollama's defaults would sample, and would punish each repeated token.
    settings = {"temperature": 0, "repeat_penalty": config.repetition_penalty or 1}
    if config.do_sample:
        settings |= {"temperature": config.temperature or 1, "top_p": config.top_p or 1, "top_k": config.top_k or 50}
    lines = [
        *(f"# {caveat}" for caveat in caveats),
        f"FROM {model}",
        *([f"ADAPTER {adapter}"] if adapter else []),
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.strip() and stop.isprintable() and '"' not in stop),
        *(f"PARAMETER {name} {value}" for name, value in settings.items()),
    ]
    return "\n".join(lines) + "\n", caveats


def go_template(tokenizer: Any, prompting: Prompting) -> tuple[str, list[str]]:
    """Return the template in Ollama's language, and the ways in which it falls short."""
    if prompting.is_plain(tokenizer):
        return "{{ .Prompt }}", []
    template = ChatTemplate(tokenizer, prompting.variables)
    opening = tokenizer.bos_token if adds_bos(tokenizer, prompting) else ""  # The reader puts that there itself.
    caveats = []
    usual, is_regular = _wording(template, prompting.style.system, opening)
    if usual is None:
        return "{{ .Prompt }}", ["The chat template could not be put into Ollama's language. Write a TEMPLATE here."]
    instructed, _ = _wording(template, _SYSTEM, opening)
    if instructed is None:
        caveats.append("The chat template refuses a system message, so Ollama leaves any out.")
    if not is_regular:
        caveats.append("The chat template words some turns of a long conversation in a way that Ollama's does not.")
    if prompting.style.has_tools:
        caveats.append("The data offered tools, and Ollama's template has no place for them. Use llama-server.")
    pairs = zip(instructed or usual, usual, strict=True)
    words = Wording(*(_either("$.System", _go(own), _go(other)) for own, other in pairs))
    request = _either("$first", _either(_IS_LAST, words.only, words.first), _either(_IS_LAST, words.last, words.middle))
    lines = [
        "{{- $first := true }}",
        "{{- range $i, $message := .Messages }}",
        '{{- if eq .Role "assistant" }}' + words.reply + "{{ .Content }}",
        '{{- else if ne .Role "system" }}' + request + "{{ .Content }}{{ $first = false }}",
        f"{{{{- if {_IS_LAST} }}}}{words.end}{{{{ end }}}}",
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines), caveats


def _wording(template: ChatTemplate, system: str, opening: str) -> tuple[Wording | None, bool]:
    """Ask the template. Also tell whether that wording is all there is to a longer conversation."""
    try:
        only, end = _between_turns(template, system, 1, opening)
    except (BadRow, ValueError):
        return None, False
    try:
        first, reply, middle, *later, last, last_end = _between_turns(template, system, 7, opening)
    except (BadRow, ValueError):
        return Wording(only, only, only, only, end, end), False
    return Wording(only, first, middle, last, reply, end), [*later, last_end] == [reply, middle, reply, end]


def _between_turns(template: ChatTemplate, system: str, turns: int, opening: str) -> Sequence[str]:
    messages = [{"role": ("user", "assistant")[number % 2], "content": _TURN} for number in range(turns)]
    text = template.prompt([{"role": "system", "content": system}, *messages] if system else messages)
    if text.count(_TURN) != turns:
        raise ValueError("the template repeats or drops a turn")
    return text.removeprefix(opening).split(_TURN)


def _either(condition: str, if_so: str, if_not: str) -> str:
    return if_so if if_so == if_not else f"{{{{ if {condition} }}}}{if_so}{{{{ else }}}}{if_not}{{{{ end }}}}"


def _go(text: str) -> str:
    """Write text as quoted strings, so that nothing in it can act on the template or end the Modelfile's quotes."""
    quoted = ('{{ "' + "".join(map(_escaped, part)) + '" }}' if part else "" for part in text.split(_SYSTEM))
    return "{{ $.System }}".join(quoted)


def _escaped(character: str) -> str:
    if character.isprintable() and character not in '"\\':
        return character
    return "\\n" if character == "\n" else f"\\U{ord(character):08x}"
