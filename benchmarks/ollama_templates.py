"""Does Ollama word a conversation from our Modelfile as the Jinja template does? It tries each template of trl's."""

import argparse
import sys
import tempfile
from collections import Counter
from importlib import resources
from pathlib import Path

from measuring import print_table
from readers import ollama

from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.prompting import Prompting
from recipe_components.export.modelfile import go_template
from recipe_components.models import ByteTokenizer

SYSTEM = [{"role": "system", "content": 'Be "brief".'}]
TURNS = [{"role": ("user", "assistant")[number % 2], "content": f"Turn {number}: {{{{ é }}}}"} for number in range(9)]
CONVERSATIONS = [[*system, *TURNS[:count]] for system in ([], SYSTEM) for count in (1, 3, 9)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="any small model, which Ollama must load though it only renders")
    model, outcomes = parser.parse_args().gguf.resolve(), Counter()
    files = [file for file in (resources.files("trl") / "chat_templates").iterdir() if file.name.endswith(".jinja")]
    with ollama() as chat, tempfile.TemporaryDirectory() as scratch:
        for file in files:
            tokenizer = ByteTokenizer()
            tokenizer.chat_template, tokenizer.bos_token = file.read_text(encoding="utf-8"), "<|endoftext|>"
            text, caveats = go_template(tokenizer, Prompting())
            (modelfile := Path(scratch, "Modelfile")).write_text(f'FROM {model}\nTEMPLATE """{text}"""\n', "utf-8")
            template = ChatTemplate(tokenizer, {})
            taken = [messages for messages in CONVERSATIONS if template.tried(messages)]
            found = [own["_debug_info"]["rendered_template"] for own in chat(modelfile, taken, _debug_render_only=True)]
            is_alike = bool(taken) and found == list(map(template.prompt, taken))
            otherwise = "other text, and told" if caveats else "other text, in silence"
            outcomes["the same text" if is_alike else otherwise] += 1
            if not is_alike:
                print(file.name, caveats, file=sys.stderr)
    print_table([{f"Of {len(files)} templates": outcome, "": str(count)} for outcome, count in outcomes.items()])


if __name__ == "__main__":
    main()
