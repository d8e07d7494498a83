# ANIL on Omniglot: MAML whose inner loop adapts only the head, which is MSML with neither Stiefel nor stages.
extends: maml_omniglot
method: {name: msml, steps: 5, geometry: euclidean, head_start: learned, feature_length: null}
