"""Backbones from timm, with their pretrained weights and their own preprocessing."""

import difflib
from collections import OrderedDict
from statistics import fmean
from typing import Any

import timm
from torch import nn

from dist_msml.core.errors import UserError
from dist_msml.models.weights import Weights
from dist_msml.settings import DataSettings, ModelSettings


class TimmModel:
    """An entry of timm's registry, which is part of the library: looking one up needs no network."""

    def __init__(self, name: str) -> None:
        name = name.removeprefix("timm:")
        if not timm.is_model(name):
            raise _unknown(name)
        try:
            self.card = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError:  # the architecture has no such tag
            raise _unknown(name) from None
        #: With its tag, which says what the weights were trained on.
        self.name = name if "." in name or not self.card.tag else f"{name}.{self.card.tag}"

    def preprocessing(self, data: DataSettings) -> dict[str, Any]:
        card = self.card
        size = data.size or min(card.input_size[-1], data.resize or card.input_size[-1])
        mean, std = (
            list(values) if len(values) == data.channels else [round(fmean(values), 4)]
            for values in (card.mean, card.std)
        )
        return {
            "data.size": size,
            "data.resize": max(size, int(size / card.crop_pct)),
            "data.interpolation": "bilinear" if card.interpolation == "bilinear" else "bicubic",
            "data.mean": mean,
            "data.std": std,
        }

    def build(
        self, settings: ModelSettings, data: DataSettings, weights: Weights | None, download: bool
    ) -> nn.Module:
        """The model without its classifier, followed by `model.dropout` on its features."""
        options: dict[str, Any] = {"num_classes": 0, "in_chans": data.channels}
        if self.card.fixed_input_size:
            options["img_size"] = data.size  # timm resamples the position embeddings to fit
        options |= settings.options
        if weights:
            model = self._from_file(weights, options)
        else:
            model = self._downloaded(options) if download else self._create(False, options)
        for layer in model.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0  # some drop parts of what all images share, such as position biases
        return nn.Sequential(OrderedDict(model=model, dropout=nn.Dropout(settings.dropout)))

    def _create(self, pretrained: bool, options: dict[str, Any]) -> nn.Module:
        try:
            return timm.create_model(self.name, pretrained=pretrained, **options)
        except (TypeError, AssertionError) as error:
            raise UserError(f"model.options or data.size do not fit {self.name}: {error}") from None

    def _downloaded(self, options: dict[str, Any]) -> nn.Module:
        if not self.card.has_weights:
            raise UserError(
                f"timm has no pretrained weights for {self.name}: "
                "set model.weights to a file, or to `random` to train it from the start"
            )
        try:
            return self._create(True, options)
        except UserError:
            raise
        except Exception as error:  # the hub's client raises errors of many kinds
            raise UserError(
                f"cannot load the pretrained weights of {self.name}: {_brief(error)}\n"
                "Without a network, copy the model's file here and name it in model.weights."
            ) from None

    def _from_file(self, weights: Weights, options: dict[str, Any]) -> nn.Module:
        # timm adapts the file to the image size and channels. It overlooks missing tensors whenever it drops
        # a classifier, so the classifier is dropped here, and timm is told that there was none.
        names = self.card.classifier or ()
        heads = tuple(f"{head.split('.')[0]}." for head in ([names] if isinstance(names, str) else names))
        kept = set(self._create(False, options).state_dict())  # a head may hold the last norm, too
        state = {key: v for key, v in weights.tensors.items() if key in kept or not key.startswith(heads)}
        if not state:
            raise weights.misfit(self.name, "it holds no weights for the backbone")
        card = {"state_dict": state, "num_classes": 0, "label_offset": 0}
        try:
            model = self._create(True, options | {"pretrained_cfg_overlay": card})
        except (RuntimeError, KeyError, ValueError) as error:
            raise weights.misfit(self.name, _brief(error)) from None
        del model.pretrained_cfg["state_dict"]  # type: ignore[union-attr, operator]  # a second copy of the weights
        return model


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if len(text) < 300 else f"{text[:300]}..."


def _unknown(name: str) -> UserError:
    tagged = timm.list_pretrained()
    choices = [entry for entry in tagged if entry.startswith(name.partition(".")[0] + ".")]
    choices = choices or ["conv4", "wrn-22-10", *(tagged if "." in name else timm.list_models())]
    nearest = difflib.get_close_matches(name, choices, n=3) or [c for c in choices if name in c][:3]
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    return UserError(
        f"model.backbone={name} is none of conv4, wrn-DEPTH-WIDTH, a timm model or FILE.py:NAME.{hint}"
    )
