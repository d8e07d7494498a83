# MSML's head on a frozen DINOv2-S, for your own photos. The backbone was trained on outside data.
# It needs 5 test classes, with 6 images each. On a CPU, data.size=112 takes a quarter of the arithmetic.
data: {size: 224}
model: {backbone: vit_small_patch14_dinov2.lvd142m}
episode: {queries: 5}
method: {steps: 10, step_size: 0.03, feature_length: 18, whiten: true}
# The whitening is all that is fitted. Outer steps on the images that it has seen make the head overconfident.
train: {steps: 0, backbone: none}
eval: {episodes: 600}
