# Muon on the hidden matrices, and Lion on the rest. NorMuon, Dion and Dion2 take its place as they are.
_base_: smoke/pretrain

optimizer:
  _target_: recipe_components.optim.Muon
  lr: 0.02
