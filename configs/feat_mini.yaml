# FEAT with ResNet-12 on mini-ImageNet, 5-way 1-shot: inductive, training classes only.
data:
  path: data/mini-imagenet
  size: 84
  resize: 92
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: resnet12}
method: {name: feat}
pretrain:
  epochs: 500
  augment: {area: 0.08, flip: true, colour: 0.4}
train:
  steps: 20000
  backbone: all
  optimizer: sgd
  lr: 2.0e-4
  method_lr: 2.0e-3
  weight_decay: 5.0e-4
  schedule: step
  decay: 0.5
  decay_every: 4000
  log_every: 100
