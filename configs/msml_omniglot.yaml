# MSML with Conv4 on Omniglot: inductive, training classes only.
# It skips pretraining: a classifier of 4,112 classes with 20 drawings each learns far more slowly than tasks do.
data: {path: data/omniglot, size: 28, channels: 1, mean: [0.92], std: [0.27]}
model: {backbone: conv4, options: {pools: 3}}
method: {steps: 10, stages: [2, 5, 10], stage_weights: [0.1, 0.2, 0.7]}
train:
  steps: 2400
  tasks_per_step: 8
  ways: 32
  related: 0.25
  queries: 1
  backbone: all
  lr: 3.0e-3
  muon_lr: 0.03
  method_lr: 1.0e-2
  warmup: 20
  augment: {rotate: 10, shift: 0.05}
  log_every: 50
eval: {episodes: 2000, val_every: 800, val_episodes: 1000}
