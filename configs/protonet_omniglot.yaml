# Prototypical networks on Omniglot, with the backbone, pretraining and tasks of msml_omniglot.
extends: msml_omniglot
method: {name: protonet, metric: euclidean}
