# Full training with weights, gradients, optimizer state and block inputs on disk.
_base_: smoke/full

swap: {prefetch: 1, resident_last: 1, offload_activations: true}
clip_grad_norm: {max_norm: 1.0}
step_scheduler: {ckpt_every_steps: 3}
