"""Two kinds of parallelism at once."""

import pytest

from tests.distributed.launching import outcome, run_cases

LORA = {"peft": {"rank": 3}}
MIXTURE = {"architecture": "mixtral", "objective__aux_loss_coef": 0.5}
ONE_AT_A_TIME = {"step_scheduler__local_batch_size": 1}
PRETRAINING = {
    "model__pretrained_model_name_or_path": None,
    "model": {"_target_": "recipe_components.models.GPT", "hidden_size": 32, "num_attention_heads": 4},
    "model__num_hidden_layers": 2,
    "dataset": {"_target_": "recipe_components.data.PretrainingDataset", "sequence_length": 51},
}
CASES = {
    "shard_sequence_gpt": ({"tp_size": 2, "sequence_parallel": True}, PRETRAINING),
    "replicate_shard": ({"dp_replicate_size": 2}, {}),
    "shard_tensor": ({"tp_size": 2}, {"architecture": "qwen3"}),
    "shard_sequence_lora": ({"tp_size": 2, "sequence_parallel": True}, LORA),
    "shard_pipeline": ({"pp_size": 2}, ONE_AT_A_TIME),
    "shard_interleaved": (
        {"pp_size": 2, "pp_schedule": "interleaved"},
        ONE_AT_A_TIME | {"activation_checkpointing": True},
    ),
    "shard_context": ({"cp_size": 2}, {}),
    "shard_expert": ({"ep_size": 2}, MIXTURE),
    "pipeline_sequence": ({"pp_size": 2, "tp_size": 2, "sequence_parallel": True}, {}),
    "pipeline_context": ({"pp_size": 2, "cp_size": 2}, {}),
    "tensor_context": ({"tp_size": 2, "cp_size": 2}, {}),
    "four_stages": ({"pp_size": 4}, {}),
}


@pytest.fixture(scope="module")
def launched(recipe, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    cases = {name: settings(distributed=layout, **options) for name, (layout, options) in CASES.items()}
    cases["relaid"] = settings(distributed={"tp_size": 2}, step_scheduler__max_steps_this_run=1)
    cases["relaid_again"] = settings(distributed={"pp_size": 2}, output_dir="relaid")
    run_cases(4, recipe, cases, folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_layout_gives_the_weights_and_logs_of_one_process(launched, settings, alone, assert_same_result, name):
    assert_same_result(launched / name, alone(settings(**CASES[name][1])))


def test_a_run_goes_on_from_one_such_layout_to_another(launched, settings, alone, assert_same_result):
    assert outcome(launched, "relaid_again")["error"] is None
    assert_same_result(launched / "relaid", alone(settings()))
