# Meta-SGD on Omniglot in under two minutes of one core, with the network and tasks of maml_omniglot_quick.
extends: maml_omniglot_quick
method: {learn_step_size: true}
