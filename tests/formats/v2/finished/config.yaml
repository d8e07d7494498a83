format_version: 2
name: demo
seed: 0
device: cpu
precision: fp32
deterministic: false
compile: none
engine: ddp
deepspeed:
  zero_stage: 0
  offload: false
  config: null
run:
  dir: finished
data:
  path: data
  train_on: train
  size: 16
  resize: 16
  channels: 1
  interpolation: bilinear
  mean:
  - 0.92
  std:
  - 0.27
  memory_gb: 4.0
  cache_gb: 50.0
model:
  backbone: conv4
  weights: null
  norm: frozen
  dropout: 0.0
  mirror: false
  activation_checkpointing: false
  options:
    width: 4
episode:
  ways: 2
  shots: 1
  queries: 2
  query_dirichlet: null
method:
  name: msml
  whiten: false
  feature_power: null
  centre: true
  feature_length: 10.0
  feature_limit: null
  steps: 2
  step_size: 0.1
  step_schedule: constant
  learn_step_size: false
  stages:
  - 1
  - 2
  stage_weights: null
  multi_stage: true
  prior_weight: 1.0
  geometry: stiefel
  retract: false
  second_order: true
  head_start: learned
  backend: auto
  use_queries: false
pretrain:
  schedule: cosine
  decay: 0.2
  decay_every: 30
  warmup: 0
  epochs: 1
  reuse: null
  scale: 1.0
  batch: 8
  ghost_batch: 4
  parts: 1
  lr: 0.1
  muon_lr: null
  momentum: 0.9
  weight_decay: 0.0005
  label_smoothing: 0.0
  hidden: null
  classifier: linear
  augment:
    area: 0.8
    flip: false
    rotate: 10.0
    shift: 0.04
    colour: 0.0
  transfer_check: false
  objectives:
    classes: 1.0
train:
  schedule: cosine
  decay: 0.5
  decay_every: 2000
  warmup: 0
  steps: 4
  tasks_per_step: 2
  tasks_per_part: null
  micro_batch: null
  fixed_tasks: null
  images_per_class: null
  ways: null
  queries: 2
  turn_classes: false
  related: 0.0
  backbone: all
  optimizer: sgd
  weight_decay: 0.0
  lr: 0.001
  muon_lr: null
  method_lr: 0.01
  head_lr: 0.01
  augment:
    area: null
    flip: false
    rotate: 0.0
    shift: 0.0
    colour: 0.0
  checkpoint_every: 1
  log_every: 1
eval:
  split: test
  episodes: 8
  seed: 0
  val_every: 2
  val_episodes: 4
wandb:
  mode: disabled
  project: dist-msml
  entity: null
  group: null
