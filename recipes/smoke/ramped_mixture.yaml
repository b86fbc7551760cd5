# Two data sets in turn, a batch that grows, a weight decay that rises, z-loss, and a look inside at step 4.
_base_: smoke/full

dataset:
  _target_: recipe_components.data.Mixture
  path: null
  datasets:
    requests:
      _target_: recipe_components.data.ChatDataset
      path: ${bundled:examples/data/train.jsonl}
    everything:
      _target_: recipe_components.data.ChatDataset
      path: ${bundled:examples/data/train.jsonl}
      train_on: everything
      max_rows: 4
  weights: {requests: 3, everything: 1}
  loss_weights: {everything: 0.5}

objective: {z_loss_coef: 1e-4}
lr_scheduler: {lr_warmup_steps: 2, end_wd: 0.1}

step_scheduler:
  global_batch_size: 6
  batch_size_ramp: {start: 2, increment: 2, samples: 12}

callbacks:
  activation_stats: {every: 4}
  parameter_stats: {every: 4}
  step_times: {every: 4}
  flops: {every: 4, peak_tflops: 0.1}
  memory_use: {every: 4}
  save_batches: {steps: [4]}
