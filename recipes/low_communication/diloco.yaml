# Each replica takes 15 steps alone. Then all take one Nesterov step along the mean of how far they have moved.
_base_: low_communication/adamw

optimizer:
  _target_: recipe_components.optim.LocalSteps
  lr: null
  betas: null
  weight_decay: null
  inner_steps: 15
  inner:
    _target_: torch.optim.AdamW
    _partial_: true
    lr: 3e-3
    betas: [0.9, 0.95]
    weight_decay: 0.1
  outer:
    _target_: torch.optim.SGD
    _partial_: true
    lr: 0.6
    momentum: 0.9
    nesterov: true

step_scheduler:
  val_every_steps: 45
