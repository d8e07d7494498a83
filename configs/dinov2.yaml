# MSML's head on a frozen DINOv2-S, for your own photos. The backbone was trained on outside data.
# It needs 5 classes in each split and 6 images of a class. On a CPU, data.size=112 is four times as fast.
data: {size: 224}
model: {backbone: vit_small_patch14_dinov2.lvd142m}
episode: {queries: 5}
method: {steps: 10, step_size: 0.03, feature_length: 18}
train:
  steps: 40
  tasks_per_step: 8
  fixed_tasks: 64  # only the features' length is learned, which takes few images
  backbone: none
  method_lr: 2.0e-2
  log_every: 5
eval: {episodes: 600, val_every: 20, val_episodes: 50}
