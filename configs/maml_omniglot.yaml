# MAML on Omniglot, 5-way 1-shot: inductive, training classes only, chosen on validation.
extends: metasgd_omniglot
model: {options: {hidden: null}}
method: {learn_step_size: false}
