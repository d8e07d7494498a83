# MAML on Omniglot, 5-way 1-shot: inductive, training classes only, chosen on validation.
extends: metasgd_omniglot
model: {options: {hidden: null}}
method: {step_size: 0.4, learn_step_size: false}
