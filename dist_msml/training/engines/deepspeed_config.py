"""DeepSpeed's configuration. A user's JSON may tune how it works, but not change what a run computes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dist_msml.core.errors import UserError
from dist_msml.settings import DeepSpeedSettings

#: The trainer weights its losses for a sum over parts and ranks, and adds up the parts itself.
FIXED = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_allreduce_op": "sum",
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
}
REPORTS = ("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "comms_logger")
ZERO_TUNING = (
    "stage",
    "allgather_bucket_size",
    "allgather_partitions",
    "contiguous_gradients",
    "overlap_comm",
    "reduce_bucket_size",
    "reduce_scatter",
    "round_robin_gradients",
)
REASONS = {
    ("fp16", "bf16", "bfloat16", "amp", "torch_autocast"): (
        "the Stiefel update and the inner loop need float32 weights; precision=bf16 keeps them so"
    ),
    ("optimizer", "scheduler"): (
        "a checkpoint must resume on either engine; set train.lr, train.schedule and their pretrain.* twins"
    ),
    ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"): (
        "batches are set by train.tasks_per_step, train.tasks_per_part, pretrain.batch and pretrain.parts"
    ),
    (
        "gradient_clipping",
    ): "the norm would leave out the Stiefel head, and the weights would differ from ddp's",
    ("offload_param",): "the inner loop reads whole parameters on the device",
    ("offload_optimizer", "cpu_offload"): "the optimizer's state is kept on the device",
}


def deepspeed_config(settings: DeepSpeedSettings) -> dict[str, Any]:
    """What `deepspeed.initialize` is given, or a UserError for every setting that cannot be honoured."""
    own = _read(Path(settings.config).expanduser()) if settings.config else {}
    zero = own.pop("zero_optimization", {})
    if refusals := [*_refusals(own, REPORTS, ""), *_refusals(zero, ZERO_TUNING, "zero_optimization.")]:
        raise UserError(f"{settings.config} has settings that dist-msml cannot use:\n" + "\n".join(refusals))
    stage = zero.get("stage", settings.zero_stage)
    if settings.zero_stage not in (0, stage):
        raise UserError(
            f"deepspeed.zero_stage is {settings.zero_stage}, but {settings.config} says {stage!r}"
        )
    if stage not in (0, 1, 2):
        raise UserError(
            f"ZeRO stage {stage!r} is not supported: use 0, 1 or 2. Stage 3 splits the parameters, "
            "and the inner loop and the Stiefel update need them whole."
        )
    tuning = {key: zero[key] for key in ZERO_TUNING if key in zero}
    # Given a norm that is not finite, ZeRO skips the step in silence, where the run should end.
    tuning |= {"stage": stage, "compute_grad_norm": stage == 0}
    return FIXED | {key: own[key] for key in REPORTS if key in own} | {"zero_optimization": tuning}


def _read(path: Path) -> dict[str, Any]:
    """As in Hugging Face's files, "auto" leaves a value to the trainer."""
    try:
        config = json.loads(
            path.read_bytes(), object_hook=lambda pairs: {k: v for k, v in pairs.items() if v != "auto"}
        )
    except (OSError, ValueError) as error:
        raise UserError(f"deepspeed.config: cannot read {path} as JSON: {error}") from None
    if not (isinstance(config, dict) and isinstance(config.get("zero_optimization", {}), dict)):
        raise UserError(f"deepspeed.config: {path} and its zero_optimization should be JSON objects")
    return config


def _refusals(section: dict[str, Any], allowed: tuple[str, ...], prefix: str) -> Iterator[str]:
    for key, value in section.items():
        reason = next((reason for keys, reason in REASONS.items() if key in keys), None)
        if key not in allowed and not (reason and _switched_off(value)):
            reason = (
                reason or f"it is not known to leave the result as it is; these are: {', '.join(allowed)}"
            )
            yield f"  {prefix}{key}: {reason}"


def _switched_off(value: Any) -> bool:
    if isinstance(value, dict):
        return not (value.get("enabled") or value.get("type") or value.get("device", "none") != "none")
    return not value
