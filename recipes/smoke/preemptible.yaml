# A run that expects to be cut short: background saves, the best checkpoint kept, and limits that stop it well.
_base_: smoke/full

step_scheduler:
  val_every_steps: 2
  ckpt_every_steps: 2
  ckpt_every_minutes: 10

checkpoint:
  keep_last: 1
  keep_best: 1
  background: true

callbacks:
  time_limit: {minutes: 60}
  memory_limit: {max_percent: 99}
  early_stopping: {patience: 3}
