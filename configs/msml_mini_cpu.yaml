# MSML on mini-ImageNet for a machine without a GPU: a small WRN, inductive, base classes only.
data:
  path: data/mini-imagenet
  size: 56
  resize: 64
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: wrn-10-4-1024, mirror: true}
method:
  steps: 20
  step_size: 0.03
  learn_step_size: true
  stages: [5, 10, 20]
  stage_weights: [0.1, 0.2, 0.7]
  feature_power: 0.5
  centre: true
pretrain:
  epochs: 21
  ghost_batch: 16
  scale: 0.72  # 40 pixels
  muon_lr: 0.03
  classifier: cosine
  warmup: 1
  augment: {area: 0.4, flip: true, colour: 0.25}
train:
  steps: 200
  tasks_per_step: 8
  images_per_class: 80
  turn_classes: true
  backbone: none
  method_lr: 2.0e-2
  log_every: 50
eval: {episodes: 2000, val_every: 100, val_episodes: 1000}
