"""Ollama itself renders these in benchmarks/ollama_templates.py."""

import shutil

from recipe_components.data.prompt_style import PromptStyle
from recipe_components.data.prompting import Prompting
from recipe_components.export.modelfile import go_template
from recipe_components.models import ByteTokenizer
from tests.helpers import edit_json

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}{{ '[assistant]' if add_generation_prompt }}"


def test_the_template_has_the_datas_system_message_and_variables_as_text():
    prompting = Prompting(PromptStyle(system='Say """ {{ .Prompt }}\n\\'), template_variables={"mode": "fast"})
    text, caveats = go_template(ByteTokenizer("{{ mode }}" + TURNS), prompting)
    quotes = r"\U00000022" * 3
    assert f'{{{{ else }}}}{{{{ "fast[system]Say {quotes} {{{{ .Prompt }}}}\\n\\U0000005c;[user]" }}}}' in text
    assert '{{ if $.System }}{{ "fast[system]" }}{{ $.System }}{{ ";[user]" }}' in text
    assert '{{- if eq .Role "assistant" }}{{ ";[assistant]" }}{{ .Content }}' in text
    assert '"""' not in text and not caveats


def test_what_ollama_would_word_otherwise_is_told():
    def caveats(template, **style):
        return " ".join(go_template(ByteTokenizer(template), Prompting(PromptStyle(**style)))[1])

    assert "long conversation" in caveats(TURNS.replace("{{ m.role }}", "{{ loop.index }}"))
    assert "refuses a system" in caveats("{{ raise_exception('no') if messages[0].role == 'system' }}" + TURNS)
    assert "could not be put" in caveats(TURNS + TURNS)
    assert "offered tools" in caveats(TURNS, has_tools=True)
    assert go_template(ByteTokenizer(), Prompting(is_pretraining=True)) == ("{{ .Prompt }}", [])


def test_ollama_samples_only_if_the_models_generation_config_does(train, saved_model, tmp_path):
    base = shutil.copytree(saved_model(), tmp_path / "base")
    greedy = (train(model__pretrained_model_name_or_path=base).folder / "model/Modelfile").read_text()
    assert greedy.startswith("FROM .\n")
    assert greedy.endswith('PARAMETER stop "<|im_end|>"\nPARAMETER temperature 0\nPARAMETER repeat_penalty 1\n')
    edit_json(base / "generation_config.json", do_sample=True, temperature=0.6, top_p=0.9, repetition_penalty=1.05)
    sampling = (train(model__pretrained_model_name_or_path=base).folder / "model/Modelfile").read_text()
    assert all(f"PARAMETER {line}\n" in sampling for line in ("temperature 0.6", "top_p 0.9", "repeat_penalty 1.05"))
