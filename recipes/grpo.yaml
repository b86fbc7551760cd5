# GRPO: the model replies to each question eight times, and learns from which of its replies were right.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

peft:
  rank: 8

# The bundled questions are made by a script. Point `path` at a file of your own.
dataset:
  _target_: recipe_components.data.PromptDataset
  path: ${bundled:examples/largest/train.jsonl}

rollouts:
  group_size: 8
  max_new_tokens: 24
  rewards:
    correct: final_number  # One of eval's metrics. For a function of your own, write my_rewards.py:correct.

objective:
  _target_: recipe_components.objectives.GRPO

# Greedy replies to questions that are not trained on, with room for the first model's long ones.
evaluators:
  task:
    path: ${bundled:examples/largest/validation.jsonl}
    metrics: [final_number]
    max_new_tokens: 128

optimizer:
  _target_: torch.optim.AdamW
  lr: 5e-4

lr_scheduler:
  lr_decay_style: cosine
  lr_warmup_steps: 3

clip_grad_norm:
  max_norm: 1.0

step_scheduler:
  global_batch_size: 8  # prompts
  max_steps: 60
