# First-order MAML on Omniglot.
extends: maml_omniglot
method: {second_order: false}
