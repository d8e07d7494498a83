"""Counts what a training step computes and sends, and models from that its efficiency on 8 GPUs.

    python -m benchmarks.communication

The counts are those of the trainer's own step, run on the `meta` device as one rank of 1 and of 8. The times
are a model, not a measurement: see `benchmarks.timeline`.
"""

import torch

from benchmarks.harness import sized
from benchmarks.timeline import GPUS, modelled_step

CASES = [
    ("msml_mini", "pretraining"),
    ("msml_mini", "pretraining", "pretrain.batch=128", "pretrain.ghost_batch=16"),
    ("msml_mini", "meta_training"),
    ("msml_mini", "meta_training", "train.tasks_per_step=8"),
    ("msml_paper_1shot", "pretraining"),
    ("msml_paper_1shot", "meta_training"),
    ("msml_paper_5shot", "meta_training"),
]


def row(recipe: str, phase: str, *overrides: str) -> str:
    many = modelled_step(recipe, phase, *overrides)
    # One GPU is given its best, which may be a pass for each group: that saves joining them after each norm.
    ways = [[], [f"pretrain.parts={GPUS}"]] if (recipe, phase) == CASES[0] else [[]]
    alone = min(modelled_step(recipe, phase, *overrides, *way, ranks=1).seconds for way in ways)
    name = ", ".join([f"`{recipe}`", phase.replace("_", "-"), *(f"`{key}`" for key in overrides)])
    return (
        f"| {name} | {many.collectives} | {sum(message.size for message in many.messages) / 1e6:.3g} "
        f"| {1e3 * alone:.1f} | {1e3 * many.seconds:.1f} | {alone / many.seconds / GPUS:.0%} "
        f"| {'the host' if many.host > many.gpu else 'the GPU'} |"
    )


def main() -> None:
    # PyTorch gives this operation of shared batch norm no shapes on the `meta` device.
    torch.library.impl("aten::batch_norm_update_stats", "Meta", lambda x, mean, var, _: (mean + 0, var + 0))
    print(f"| step | collectives | MB | 1 GPU, ms | {GPUS} GPUs, ms | efficiency | bound by |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for case in sized(CASES, CASES[-2:-1]):
        print(row(*case), flush=True)


if __name__ == "__main__":
    main()
