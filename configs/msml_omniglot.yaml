# MSML with Conv4 on Omniglot: inductive, training classes only.
data: {path: data/omniglot, size: 28, channels: 1, mean: [0.92], std: [0.27]}
model: {backbone: conv4}
method: {steps: 20, stages: [5, 10, 20], stage_weights: [0.1, 0.2, 0.7]}
pretrain:
  epochs: 3
  augment: {area: 0.85, rotate: 10, shift: 0.04}
train:
  steps: 300
  tasks_per_step: 8
  ways: 20
  queries: 2
  backbone: all
  lr: 1.0e-3
  method_lr: 1.0e-2
  augment: {area: 0.85, rotate: 10, shift: 0.04}
eval: {episodes: 2000, val_every: 100, val_episodes: 1000}
