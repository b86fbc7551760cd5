# GRPO under LoRA and swap, with a KL penalty and two updates on each set of rollouts.
_base_: smoke/full

model: {config: {initializer_range: 0.2}}  # Under an adapter, a head with smaller weights could hardly prefer a token.
peft: {rank: 4}
swap: {prefetch: 1}
objective: {_target_: recipe_components.objectives.GRPO, beta: 0.01}
rollouts:
  group_size: 16
  max_new_tokens: 4
  rewards:
    digits: ${bundled:examples/largest/rewards.py}:digits
dataset: {path: "${bundled:examples/largest/train.jsonl}", max_rows: 12}
validation_dataset: {path: "${bundled:examples/largest/validation.jsonl}", max_rows: 8}
optimizer: {lr: 3e-2}
step_scheduler: {updates_per_batch: 2}
