# Relation Networks with Conv4 on mini-ImageNet, 5-way 1-shot: inductive, training classes only.
data:
  path: data/mini-imagenet
  size: 84
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: conv4, norm: support, options: {pools: 2}}
method: {name: relation}
train:
  steps: 62500  # 500,000 tasks
  backbone: all
  lr: 1.0e-3
  schedule: step
  decay: 0.5
  decay_every: 12500
  log_every: 100
  checkpoint_every: 2500
eval: {val_every: 2500}
