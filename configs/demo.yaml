# MSML on generated glyphs. It needs no data and no network, and takes well under a minute on two cores.
data: {path: synthetic, size: 28, channels: 1, mean: [0.92], std: [0.27]}
model: {backbone: conv4, options: {width: 32}}
method: {steps: 20, stages: [5, 10, 20], stage_weights: [0.1, 0.2, 0.7]}
pretrain:
  epochs: 8
  batch: 64
  ghost_batch: 8
  augment: {area: 0.8, rotate: 10, shift: 0.04}
train:
  steps: 40
  tasks_per_step: 8
  queries: 5
  backbone: all
  lr: 1.0e-3
  method_lr: 1.0e-2
  log_every: 10
  checkpoint_every: 100
eval: {episodes: 600, val_every: 20, val_episodes: 200}
