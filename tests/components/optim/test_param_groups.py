import pytest
import torch

from recipe_engine import RecipeError


def test_each_parameter_is_stepped_with_the_options_of_its_first_group(train):
    ours = train(
        "gpt2",
        optimizer={"_target_": "torch.optim.SGD", "lr": 0.1, "weight_decay": 0.5},
        param_groups={
            "head": {"patterns": "lm_head", "lr": 0.3},
            "late": {"patterns": ["h.3", "wte"], "weight_decay": 0.2},
        },
        lr_scheduler__lr_warmup_steps=2,
        step_scheduler__max_steps=1,
    )
    for name, before in ours.initial.items():
        rate = 0.3 if "wte" in name else 0.1
        decay = 0.2 if ".h.3." in name else 0.5 if before.ndim > 1 else 0.0
        torch.testing.assert_close(ours.weights[name], before - rate / 2 * (ours.gradients[0][name] + decay * before))


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        ({"patterns": ["lm_haed"]}, "Did you mean lm_head"),
        ({"patterns": ["lm_head"], "weight_deacy": 0}, "Did you mean weight_decay"),
        ({"patterns": ["lm_head"], "lr": -1}, "must be a number, 0 or more"),
        ({"lr": 1}, "needs `patterns`"),
    ],
)
def test_a_group_that_torch_would_accept_in_silence_is_refused(train, group, cause):
    with pytest.raises(RecipeError, match=cause):
        train(param_groups__x=group)
