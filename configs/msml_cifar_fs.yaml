# MSML on CIFAR-FS for a GPU: WRN-22-10, inductive, base classes only. Unmeasured: no GPU has run it.
extends: msml_mini
data:
  path: data/cifar-fs
  size: 64
  resize: 64
  interpolation: bicubic
  mean: [0.507, 0.487, 0.441]
  std: [0.267, 0.256, 0.276]
pretrain:
  scale: 0.75  # 48 pixels
