"""DeepSpeed's configuration. A user's JSON may tune how it works, but not change what a run computes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dist_msml.core.errors import UserError
from dist_msml.settings import DeepSpeedSettings

#: The trainer weights its losses for a sum over micro-batches and ranks, and accumulates gradients itself.
FIXED: dict[str, Any] = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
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
#: At stage 3 a block is what is gathered, reduced and stepped at once, so these have nothing to tune.
BLOCKWISE = (
    "sub_group_size",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
    "stage3_gather_16bit_weights_on_model_save",
)
STAGE_3: dict[str, Any] = {
    "stage": 3,
    "sub_group_size": 1,
    "reduce_bucket_size": 1,
    "contiguous_gradients": False,
    "overlap_comm": False,
    "stage3_param_persistence_threshold": 0,
}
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
    ("offload_param",): "the weights stay on the devices, where stage 3 shards them",
    (
        "offload_optimizer",
        "cpu_offload",
    ): 'write "offload_optimizer": {"device": "cpu"}, and pin_memory if you like',
}


def deepspeed_config(settings: DeepSpeedSettings) -> dict[str, Any]:
    """What `deepspeed.initialize` is given, or a UserError for every setting that cannot be honoured."""
    own = _read(Path(settings.config).expanduser()) if settings.config else {}
    zero = own.pop("zero_optimization", {})
    offload = zero.pop("offload_optimizer") if _on_host(zero.get("offload_optimizer")) else None
    allowed = ZERO_TUNING + BLOCKWISE
    if refusals := [*_refusals(own, REPORTS, ""), *_refusals(zero, allowed, "zero_optimization.")]:
        raise UserError(f"{settings.config} has settings that dist-msml cannot use:\n" + "\n".join(refusals))
    stage = zero.get("stage", settings.zero_stage)
    if settings.zero_stage not in (0, stage):
        raise UserError(
            f"deepspeed.zero_stage is {settings.zero_stage}, but {settings.config} says {stage!r}"
        )
    if stage not in (0, 1, 2, 3):
        raise UserError(f"there is no ZeRO stage {stage!r}: use 0, 1, 2 or 3")
    offload = offload or ({"device": "cpu", "pin_memory": True} if settings.offload else None)
    if offload and not stage:
        raise UserError("only a sharded optimizer can be offloaded: use ZeRO stage 1, 2 or 3")
    config = FIXED | {key: own[key] for key in REPORTS if key in own}
    if stage == 3:
        config["managed_gradient_accumulation"], tuning = False, dict(STAGE_3)
    else:
        config["gradient_allreduce_op"], tuning = "sum", {k: zero[k] for k in ZERO_TUNING if k in zero}
        # The norm costs a wait for the device, but offloading cannot do without it.
        tuning |= {"stage": stage, "compute_grad_norm": stage == 0 or bool(offload)}
    return config | {"zero_optimization": tuning | ({"offload_optimizer": offload} if offload else {})}


def _on_host(offload: Any) -> bool:
    return (
        isinstance(offload, dict)
        and offload.get("device") == "cpu"
        and {*offload} <= {"device", "pin_memory"}
    )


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
