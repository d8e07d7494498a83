# MSML as published: WRN-22-10, trained on the training and validation classes, transductive.
data:
  path: data/mini-imagenet
  train_on: train+val
  size: 80
  resize: 92
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: wrn-22-10, norm: batch, dropout: 0.5}
method:
  steps: 100
  step_size: 0.1
  step_schedule: cosine  # as in the authors' code; `exponential` is the paper's text
  stages: [21, 51, 100]
  stage_weights: [0.1, 0.2, 0.7]
  second_order: false
  head_start: learned
  feature_length: null
  feature_limit: 10  # not in the paper: longer features can make its update overflow
pretrain:
  epochs: 80  # the authors run 100, and meta-train from epoch 80
  hidden: 1000
  schedule: step
  decay: 0.2
  decay_every: 30
  augment: {area: 0.08, flip: true}
train:
  steps: 15000
  tasks_per_step: 1
  fixed_tasks: 5000
  backbone: subset
  lr: 1.0e-4
  head_lr: 0.01
  schedule: step
  decay: 0.5
  decay_every: 2000
  augment: {area: 0.7, flip: true}
  log_every: 100
  checkpoint_every: 2000
