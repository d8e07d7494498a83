# MSML on mini-ImageNet for a GPU: WRN-22-10, inductive, base classes only. Unmeasured: no GPU has run it.
extends: msml_mini_cpu
data: {size: 96, resize: 110}
model: {backbone: wrn-22-10-2048, dropout: 0.1}
pretrain:
  epochs: 100
  batch: 1024
  ghost_batch: 128
  lr: 0.28  # this and muon_lr grow with the square root of the batch
  muon_lr: 0.085
  warmup: 5
  scale: 0.75  # 72 pixels
train:
  steps: 250
  tasks_per_step: 16
  queries: 15
  images_per_class: null
eval: {episodes: 10000, val_episodes: 2000}
