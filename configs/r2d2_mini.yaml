# R2D2 with a wide Conv4 on mini-ImageNet, 5-way 1-shot: inductive, training classes only.
data:
  path: data/mini-imagenet
  size: 84
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: conv4, norm: support, dropout: 0.1, options: {width: [96, 192, 384, 512]}}
method: {name: r2d2}
train:
  steps: 20000
  backbone: all
  lr: 5.0e-3
  schedule: step
  decay: 0.5
  decay_every: 2000
  augment: {area: 0.7, flip: true}
  log_every: 100
eval: {val_every: 1000}
