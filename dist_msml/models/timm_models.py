"""Backbones from timm, with their pretrained weights and their own preprocessing."""

import difflib
import re
from statistics import fmean
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_msml.core.errors import UserError, out_of_memory
from dist_msml.models.weights import COUNTER, State, Weights, misplaced
from dist_msml.settings import DataSettings, ModelSettings

#: The only tensors that tell some vision transformers from others.
VIT_VARIANTS = re.compile(r"(cls|dist|reg|register)_token|norm_pre\.")


class TimmNetwork(nn.Module):
    """A model without its classifier, then dropout. A transformer's map is its grid of patch tokens."""

    returns_map = False
    #: Whether the features are followed by the means of the four quarters of the last map but one.
    returns_detail = False

    def __init__(self, model: nn.Module, dropout: float) -> None:
        super().__init__()
        self.model, self.dropout = model, nn.Dropout(dropout)

    def forward(self, images: Tensor) -> Tensor:
        if self.returns_detail:
            return self._with_detail(images)
        features: Tensor = self.dropout(self._map(images) if self.returns_map else self.model(images))
        return features

    def _with_detail(self, images: Tensor) -> Tensor:
        model: Any = self.model
        last, (earlier, _) = model.forward_intermediates(images, indices=2, norm=True, output_fmt="NCHW")
        return torch.cat([model.forward_head(last), F.adaptive_avg_pool2d(earlier, 2).flatten(1)], 1)

    def _map(self, images: Tensor) -> Tensor:
        if not (stages := getattr(self.model, "forward_intermediates", None)):
            raise UserError(
                f"this method needs a feature map, and timm gives none for {type(self.model).__name__}: "
                "choose another model.backbone, such as resnet18"
            )
        last: Tensor = stages(images, indices=1, norm=True, output_fmt="NCHW", intermediates_only=True)[0]
        return last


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
        return TimmNetwork(model, settings.dropout)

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
        """timm adapts each candidate to the image size and channels, and translates its authors' names."""
        wanted = {key for key in self._create(False, options).state_dict() if not key.endswith(COUNTER)}
        prefixes = weights.prefixes(wanted)
        if not wanted <= weights.under(prefixes[0]).keys():
            prefixes = list(dict.fromkeys(prefixes + weights.containers(len(wanted) // 2)))
        states = {prefix: self._without_heads(weights.under(prefix), wanted) for prefix in prefixes}
        models, causes = {}, []
        for prefix, state in states.items():
            try:
                models[prefix] = self._filled(state, options)
            except (RuntimeError, LookupError, ValueError) as error:
                if out_of_memory(error):
                    raise
                causes.append(f"under {prefix[:-1]}, {_brief(error)}" if prefix else _brief(error))
        if not models:
            raise weights.misfit(self.name, causes[0])
        prefix = weights.choose({prefix: model.state_dict() for prefix, model in models.items()}, self.name)
        weights.report(prefix, states[prefix], self.name)
        return models[prefix]

    def _without_heads(self, state: State, wanted: set[str]) -> State:
        if wanted <= state.keys():
            # A surplus within the backbone is for timm to convert, or else to refuse.
            kept = wanted.union(misplaced(state, wanted), filter(VIT_VARIANTS.match, state))
            return {key: value for key, value in state.items() if key in kept}
        names = self.card.classifier or ()
        heads = tuple(f"{head.split('.')[0]}." for head in ([names] if isinstance(names, str) else names))
        # A head may hold the last norm, too.
        return {key: value for key, value in state.items() if key in wanted or not key.startswith(heads)}

    def _filled(self, state: State, options: dict[str, Any]) -> nn.Module:
        if not state:
            raise ValueError("it holds no weights for the backbone")
        # timm overlooks missing tensors whenever it drops a classifier, so it is told that there was none.
        card = {"state_dict": dict(state), "num_classes": 0, "label_offset": 0}
        model = self._create(True, options | {"pretrained_cfg_overlay": card})
        del model.pretrained_cfg["state_dict"]  # type: ignore[union-attr, operator]  # a second copy of the weights
        return model


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if len(text) < 300 else f"{text[:300]}..."


def _unknown(name: str) -> UserError:
    tagged = timm.list_pretrained()
    choices = [entry for entry in tagged if entry.startswith(name.partition(".")[0] + ".")]
    choices = choices or ["conv4", "resnet12", "wrn-22-10", *(tagged if "." in name else timm.list_models())]
    nearest = difflib.get_close_matches(name, choices, n=3) or [c for c in choices if name in c][:3]
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    return UserError(
        f"model.backbone={name} is none of conv4, resnet12, wrn-DEPTH-WIDTH, "
        f"a timm model or FILE.py:NAME.{hint}"
    )
