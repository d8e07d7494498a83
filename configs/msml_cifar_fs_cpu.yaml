# MSML on CIFAR-FS for a machine without a GPU: a small WRN, inductive, base classes only.
extends: msml_mini_cpu
data:
  path: data/cifar-fs
  size: 40
  resize: 40
  interpolation: bicubic
  mean: [0.507, 0.487, 0.441]
  std: [0.267, 0.256, 0.276]
pretrain:
  epochs: 22
  scale: 0.8  # 32 pixels
