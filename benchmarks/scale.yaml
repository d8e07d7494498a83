# For `benchmarks.commands scale`: a tiny network under a small budget, so that the data path is what is timed.
data: {size: 16, resize: 84, mean: [0.471, 0.450, 0.404], std: [0.275, 0.267, 0.282], memory_gb: 0.5}
model: {backbone: conv4, options: {width: 8}}
method: {steps: 20, stages: [5, 10, 20], stage_weights: [0.1, 0.2, 0.7]}
pretrain:
  epochs: 1
  batch: 512
  augment: {area: 0.4, flip: true, colour: 0.25}
train:
  steps: 100
  tasks_per_step: 4
  queries: 5
  backbone: all
  method_lr: 1.0e-2
  augment: {area: 0.7, flip: true}
  log_every: 50
eval: {val_every: 200, val_episodes: 1000}
