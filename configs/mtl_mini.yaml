# MTL with ResNet-12 on mini-ImageNet, 5-way 1-shot: inductive, training classes only.
data:
  path: data/mini-imagenet
  size: 80
  resize: 92
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: resnet12, options: {width: [64, 128, 256, 512]}}
method: {name: mtl}
pretrain:
  epochs: 100
  schedule: step
  decay: 0.2
  decay_every: 30
  augment: {area: 0.08, flip: true}
train:
  steps: 10000
  lr: 1.0e-4
  method_lr: 1.0e-3
  schedule: step
  decay: 0.5
  decay_every: 1000
  log_every: 100
