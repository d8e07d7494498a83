# The demo's small network and short schedule, in colour at 84 pixels: what `train data.path=DIR` takes without
# --config. It needs no network. For accuracy on a small collection, the dinov2 recipe does far better.
extends: demo
data: {path: null, size: 84, channels: 3, mean: null, std: null}
