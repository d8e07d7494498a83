"""A network's repeated blocks: the units of activation checkpointing, and of sharded parameters."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from dist_msml.models.backbone import Backbone
from dist_msml.models.layers import Scope
from dist_msml.models.measuring import blank_image, layers_with_parameters

ENTRIES = ("forward", "pooled")  # Conv4 runs its blocks through the second


class Block:
    """Keeps only its inputs for the backward pass, which runs it again."""

    def __init__(self, module: nn.Module, scope: Scope) -> None:
        self.module, self.scope = module, scope
        #: The parameters that nothing outside the block reads.
        self.private = list(module.parameters())
        #: Gives the tensors that stand in for some of those, for the length of one run.
        self.lend: Callable[[], dict[nn.Parameter, Tensor]] = dict
        self.running = False

    def run(self, entry: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.running:
            return entry(*args, **kwargs)
        run = partial(self._run, entry, kwargs)
        if torch.is_grad_enabled() and self.scope.current.recompute:
            return checkpoint(run, *args, use_reentrant=False)
        return run(*args)

    def _run(self, entry: Callable[..., Any], kwargs: dict[str, Any], *args: Any) -> Any:
        lent = self.lend()
        slots: list[tuple[Any, str, Any]] = [
            (layer._parameters, name, parameter)
            for layer in self.module.modules()
            for name, parameter in layer._parameters.items()
            if parameter in lent
        ]
        for slot, name, parameter in slots:
            slot[name] = lent[parameter]
        self.running = True
        try:
            return entry(*args, **kwargs)
        finally:
            self.running = False
            for slot, name, parameter in slots:
                slot[name] = parameter
            for layer in self.module.modules():  # as after a run of the whole backbone
                getattr(layer, "attention_bias_cache", {}).clear()


def blocks_of(model: nn.Module) -> list[Block]:
    """Those that `checkpoint_blocks` has made."""
    return [vars(module)["as_block"] for module in model.modules() if "as_block" in vars(module)]


def checkpoint_blocks(backbone: Backbone) -> None:
    """Turn activation checkpointing on. The names of the weights stay as they are."""
    if blocks_of(backbone):
        return
    trial = _Trial(list(dict.fromkeys(_repeated(backbone.net))))
    trial.run(backbone)
    blocks = [Block(module, backbone.scope) for module in trial.repeatable()]
    for block in blocks:
        block.private = [p for p in block.private if p not in trial.public]
        vars(block.module)["as_block"] = block
        _intercept(block.module, partial(partial, block.run))
    dropped = [trial.held[block.module] for block in blocks]
    kept = sum(trial.inputs[block.module] for block in blocks) + max(dropped, default=0)
    backbone.activation_bytes = max(1, backbone.activation_bytes - sum(dropped) + kept)


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost members of lists that have layers of their own, and a matrix or filter among them."""
    for child in module.children():
        if inner := list(_repeated(child)):
            yield from inner
        elif isinstance(module, nn.Sequential | nn.ModuleList) and list(child.children()):
            yield from [child] * any(parameter.dim() > 1 for parameter in child.parameters())


def _intercept(module: nn.Module, wrap: Callable[[Any], Any]) -> None:
    for name in ENTRIES:
        if callable(entry := getattr(type(module), name, None)):
            vars(module)[name] = wrap(vars(module).get(name) or partial(entry, module))


class _Trial(TorchFunctionMode):
    """Runs one image, to see how a network uses the modules that look like blocks."""

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self.owned = {module: set(module.parameters()) for module in modules}
        self.inside: nn.Module | None = None
        #: The parameters that are read outside a block that has them, or by several blocks.
        self.public: set[nn.Parameter] = set()
        self.unfit: set[nn.Module] = set()
        #: For each module that ran, the bytes of its inputs, and of its activations as `measure` counts them.
        self.inputs: dict[nn.Module, int] = {}
        self.held = dict.fromkeys(modules, 0)

    @torch.no_grad()
    def run(self, backbone: Backbone) -> None:
        before = {module: dict(vars(module)) for module in self.owned}
        hooks = [layer.register_forward_hook(self._note_output) for layer in layers_with_parameters(backbone)]
        for module in self.owned:
            _intercept(module, partial(partial, self._enter, module))
        image = blank_image(backbone, backbone.image_shape)
        with self:
            backbone(image)
        for hook in hooks:
            hook.remove()
        for module, attributes in before.items():
            for name in ENTRIES:
                vars(module).pop(name, None)
            vars(module).update({name: attributes[name] for name in ENTRIES if name in attributes})
        seen: set[nn.Parameter] = set()
        for parameters in self.owned.values():
            self.public |= seen & parameters
            seen |= parameters

    def repeatable(self) -> list[nn.Module]:
        return [module for module in self.inputs if module not in self.unfit]

    def _enter(self, module: nn.Module, entry: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.inside is module:
            return entry(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        versions = [x._version for x in tensors]
        self.inputs[module] = self.inputs.get(module, 0) + sum(x.nbytes for x in tensors)
        outer, self.inside = self.inside, module
        output = entry(*args, **kwargs)
        self.inside = outer
        # A second run must meet the same inputs.
        mutable = any(isinstance(x, list | dict) for x in (*args, *kwargs.values()))
        if mutable or versions != [x._version for x in tensors]:
            self.unfit.add(module)
        return output

    def _note_output(self, _layer: nn.Module, _inputs: object, output: object) -> None:
        if self.inside is not None and isinstance(output, Tensor):
            self.held[self.inside] += 2 * output.nbytes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = set() if self.inside is None else self.owned[self.inside]
        self.public |= {x for x in tree_leaves((args, kwargs)) if isinstance(x, nn.Parameter)} - own
        return func(*args, **kwargs or {})
