"""What spares a step its waits, beyond the smoke recipes."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipe_components.lm import GenerationSettings, LanguageModel
from recipe_components.lm.mirrors import Mirrored
from recipe_engine import Metrics
from tests.standin import waits
from tests.standin.runs import assert_few_waits, only_on

pytestmark = [pytest.mark.standin, only_on("cuda")]
COUNTING = {"recipe": {"_target_": "tests.standin.runs.Counting"}, "precision": "fp32", "step_scheduler__max_steps": 2}


def test_metrics_of_any_types_come_in_one_wait_and_again_only_after_a_change():
    values = {"flag": torch.tensor(True), "half": torch.tensor(0.5).half(), "row": torch.arange(6).view(2, 3)[:, 1]}
    metrics = Metrics(values={name: item.cuda() for name, item in values.items()})
    with waits.recorded() as noted:
        assert metrics.plain().values == metrics.plain().values == {"flag": True, "half": 0.5, "row": [1, 4]}
        assert len(noted) == 1
        metrics.values["half"] += 1
        assert metrics.plain().values["half"] == 1.5


def test_a_mirrored_tensor_answers_from_the_host_until_it_is_changed():
    host = torch.tensor([[3, 0, 3]])
    tokens = Mirrored.of(host.cuda(), host)
    with waits.recorded() as noted:
        assert int((tokens == 3).sum()) == 2 and not tokens.to("cuda", torch.bool).all() and not noted
    tokens[0].add_(1)
    assert tokens.tolist() == [[4, 1, 4]] and tokens.bool().all()


@pytest.mark.parametrize("architecture", ["idefics3", "gemma3"])
def test_a_model_that_sees_images_has_the_gradients_of_the_cpu(train, seeing, architecture):
    ours, expected = (train(device=device, **COUNTING, **seeing(architecture)) for device in ("cuda", "cpu"))
    torch.testing.assert_close(ours.gradients[0], expected.gradients[0])
    if architecture != "idefics3":  # Its own code looks at the pixels, to leave out images that are padding.
        assert_few_waits(ours)


@pytest.mark.parametrize("architecture", ["mixtral", "deepseek_v3", "gemma2", "bloom"])
def test_other_architectures_wait_no_more(train, architecture):
    assert_few_waits(train(architecture, device="cuda", **COUNTING | {"precision": "bf16"}))


def test_frozen_norms_beside_trained_weights_wait_no_more(train):
    frozen = {"precision": "bf16", "transforms__freeze__patterns": ["ln_1", "ln_2.bias"]}
    assert_few_waits(train("gpt2", device="cuda", **COUNTING | frozen))


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_step_of_generation_waits_once_and_gives_the_tokens_of_the_cpu(saved_model, temperature):
    model = AutoModelForCausalLM.from_pretrained(saved_model("mistral"))
    model.generation_config.update(eos_token_id=None, repetition_penalty=1.3)
    prompts = [list(range(length, 2 * length)) for length in (3, 20, 9)]

    def replies(count):
        return LanguageModel(model).generate(prompts, GenerationSettings(count, temperature, seed=0))

    expected, counts = replies(9), []
    model.cuda()
    for count in (1, 4, 9):  # The first may also try the model out.
        with waits.recorded() as noted:
            ours = replies(count)
        counts.append(len(noted))
    assert ours == expected and counts[2] - counts[1] == 5, "\n".join(noted)
