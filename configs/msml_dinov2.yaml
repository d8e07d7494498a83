# MSML that meta-trains DINOv2-S itself, on CIFAR-FS or any data.path. The backbone was trained on outside data.
# For a larger DINOv2, set model.backbone and add engine=deepspeed deepspeed.zero_stage=3.
extends: dinov2
data: {path: data/cifar-fs}
# A whitening that is fitted before meta-training would not fit the backbone after it.
method: {whiten: false, feature_length: 10, learn_step_size: true}
train:
  steps: 2000
  tasks_per_step: 8
  backbone: all
  lr: 2.0e-5
  method_lr: 3.0e-3
  warmup: 20
  augment: {flip: true}
eval: {episodes: 2000, val_every: 250}
