# DoRA on two kinds of layer, in fp16 with loss scaling.
_base_: smoke/full

precision: fp16
peft:
  use_dora: true
  target_modules: [q_proj, down_proj]
