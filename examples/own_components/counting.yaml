# The recipe's folder is importable, so `counting` is the file beside it. `counting.py:Bigram` works too.
model:
  _target_: counting.Bigram
  vocab_size: 20

dataset:
  _target_: counting.Counting
  vocab_size: ${model.vocab_size}

dataloader:
  collate_fn: counting.stack

optimizer:
  _target_: torch.optim.Adam
  lr: 0.05

step_scheduler:
  global_batch_size: 16
  local_batch_size: 8
  max_steps: 200

callbacks:
  good:
    _target_: counting.StopWhenGood
    loss: 0.05
