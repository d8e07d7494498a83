# Meta-SGD with Conv4 on mini-ImageNet, 5-way 1-shot: inductive, training classes only, chosen on validation.
data:
  path: data/mini-imagenet
  size: 84
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: conv4, norm: support, options: {width: 32}}
method:
  name: metasgd
  steps: 1
  step_size: 0.01
  learn_step_size: true
  geometry: euclidean
  head_start: learned
  feature_length: null
train:
  steps: 30000
  tasks_per_step: 8
  backbone: all
  lr: 1.0e-3
  augment: {area: 0.7, flip: true}
  log_every: 100
  checkpoint_every: 2000
eval: {episodes: 2000, val_every: 2000, val_episodes: 500}
