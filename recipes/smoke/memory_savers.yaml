# Weights and gradients in bf16, each gradient used and freed at once, and a small state kept on the host.
# Automagic, or any optimizer of another library, can take GenericOptim's place.
_base_: smoke/full

precision: bf16

optimizer:
  _target_: recipe_components.optim.GradientRelease
  lr: null
  inner:
    _target_: recipe_components.optim.StateOnHost
    _partial_: true
    inner:
      _target_: recipe_components.optim.KahanSummation
      _partial_: true
      inner:
        _target_: recipe_components.optim.GenericOptim
        _partial_: true
        lr: 3e-3
        momentum_type: sm
        rank: 8
        second_moment_type: sn
