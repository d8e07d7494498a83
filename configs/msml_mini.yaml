# MSML on mini-ImageNet for a GPU: WRN-22-10, inductive, training classes only. Not yet tuned at this size.
extends: msml_mini_cpu
data: {size: 80, resize: 92}
model: {backbone: wrn-22-10, dropout: 0.1}
pretrain:
  epochs: 100
  batch: 128
  augment: {area: 0.2, colour: 0.4}
train:
  steps: 2000
  tasks_per_step: 8
  queries: 15
  backbone: subset
eval: {episodes: 10000, val_episodes: 2000}
