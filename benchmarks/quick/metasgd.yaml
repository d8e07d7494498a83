# Meta-SGD on Omniglot for one core, with the network and tasks of maml.yaml.
extends: maml.yaml
method: {learn_step_size: true}
