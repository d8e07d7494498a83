"""Settings that an earlier release stored, in today's shape."""

from dist_msml.core.errors import UserError
from dist_msml.settings.values import Values

TRANSFORMS_OFF = {
    "whiten": False,
    "feature_power": None,
    "centre": False,
    "feature_length": None,
    "feature_limit": None,
}


def upgraded(values: Values, source: object) -> Values:
    version = values.get("format_version", 2)
    if version not in (1, 2):
        raise UserError(f"{source} has format version {version}; upgrade dist-msml to read it")
    return _from_version_1(values) if version == 1 else values


def _from_version_1(values: Values) -> Values:
    """Version 1 stored the keys of all methods. Those that the run's own method ignored are dropped."""
    name = values.get("method.name", "msml")
    keys = {key.removeprefix("method."): value for key, value in values.items() if key.startswith("method.")}
    options = {key: value for key, value in keys.items() if key.startswith("options.")}
    if name == "protonet":
        keys = TRANSFORMS_OFF | {key: keys[key] for key in ("name", "metric") if key in keys}
    elif name in ("msml", "metasgd"):
        ignored = {"metric", *options, "whiten" if name == "metasgd" else None}
        ignored |= {"feature_limit"} if keys.get("feature_length", 10.0) else set()
        keys = (
            TRANSFORMS_OFF
            | {"feature_length": 10.0}
            | {key: v for key, v in keys.items() if key not in ignored}
        )
    else:
        keys = {"name": name} | options
    others = {key: value for key, value in values.items() if not key.startswith("method.")}
    return others | {f"method.{key}": value for key, value in keys.items()} | {"format_version": 2}
