# A preference loss of your own, with a frozen reference. Try it with --swap.prefetch 1, or --nproc-per-node 2.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

models:
  reference:
    pretrained_model_name_or_path: ${model.pretrained_model_name_or_path}

peft: {rank: 8}

dataset:
  _target_: preference.py:Pairs
  path: ${bundled:examples/data/train.jsonl}

validation_dataset:
  _target_: preference.py:Pairs
  path: ${bundled:examples/data/validation.jsonl}

objective:
  _target_: preference.py:Preference
  beta: 0.1

optimizer:
  _target_: torch.optim.AdamW
  lr: 5e-4

step_scheduler:
  global_batch_size: 8  # pairs
  local_batch_size: 4
  max_steps: 10
