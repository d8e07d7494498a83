"""Reads `model.weights`, a local file, and finds the backbone among whatever else it holds."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from dist_msml.core.errors import UserError, say, some
from dist_msml.core.files import file_hash
from dist_msml.core.process import launched_rank
from dist_msml.core.tensor_file import load_tensors
from dist_msml.models.torch_file import read_torch_file

RANDOM = "random"  # as `model.weights`: start a timm model untrained
WRAPPERS = r"(?<![^.])((module|_orig_mod)\.)+"  # what DistributedDataParallel and torch.compile put in names
COUNTER = "num_batches_tracked"

type State = dict[str, Tensor]


class WeightsPath(Path):
    #: What follows `#` in the setting: how the names of the wanted network begin, in a file of several.
    network = ""


@dataclass(frozen=True)
class Weights:
    path: Path
    tensors: State
    #: Whether a run wrote the file. Its names are then those of a Backbone, not of the bare network.
    from_run: bool = False
    #: The hashes of the classes that the run was trained on.
    classes: list[str] = field(default_factory=list)
    #: The prefix that the user chose, with its dot. A dot alone chooses the names that have no prefix.
    network: str = ""

    def load_into(self, module: nn.Module, name: str) -> None:
        """Fill every tensor of `module`, from the one network in the file that fits it.

        A module with `published_names()` also takes other spellings. Each maps the module's names to those in
        others' files. A tensor that it leaves out has no counterpart there, and keeps its value.
        """
        ours = {key: value for key, value in module.state_dict().items() if not key.endswith(COUNTER)}
        fits: dict[str, State] = {}
        misfits: list[tuple[int, str]] = []
        for spelling in [*_spellings(ours), *getattr(module, "published_names", list)()]:
            wanted = {theirs: ours[key] for key, theirs in spelling.items()}
            for prefix in self.prefixes(wanted):
                state = self.under(prefix)
                if faults := self._faults(state, wanted):
                    shared = sum(key in state for key in wanted)
                    misfits.append((shared, f"under {prefix[:-1]}, {faults}" if prefix else faults))
                else:
                    fits[prefix] = {key: state[theirs] for key, theirs in spelling.items()}
            if fits:
                prefix = self.choose(fits, name)
                module.load_state_dict(fits[prefix], strict=False)
                self.report(prefix, wanted, name)
                return
        raise self.misfit(name, max(misfits, key=lambda misfit: misfit[0])[1])

    def prefixes(self, wanted: Collection[str]) -> list[str]:
        """Those under which the file has most of the names in `wanted`."""
        counts: Counter[str] = Counter()
        for key in self.tensors:
            counts.update(prefix for prefix, rest in _splits(key, self.network) if rest in wanted)
        most = max(counts.values(), default=0)
        nearest = [prefix for prefix, count in counts.items() if count == most]
        return nearest or self.containers(1)[:1] or [""]

    def containers(self, size: int) -> list[str]:
        """The prefixes of at least `size` tensors, whatever their names."""
        counts = Counter(prefix for key in self.tensors for prefix, _ in _splits(key, self.network))
        return [prefix for prefix, count in counts.items() if count >= size]

    def under(self, prefix: str) -> State:
        return {rest: self.tensors[key] for key, rest in self._names(prefix).items()}

    def choose(self, fits: Mapping[str, State], name: str) -> str:
        """The prefix to load. Copies count as one, and a moving average is kept because it scores better."""
        averages = [prefix for prefix in fits if "ema" in re.split(r"[._]", prefix.lower())]
        first, *others = averages or fits
        if all(_same(fits[first], fits[other]) for other in others):
            return first
        choices = "".join(f"\n  model.weights={self.path}#{prefix[:-1] or '.'}" for prefix in fits)
        raise UserError(
            f"model.weights: {self.path} holds {len(fits)} networks that fit {name}. Choose one:{choices}"
        )

    def report(self, prefix: str, taken: Collection[str], name: str) -> None:
        if launched_rank() or self.from_run:
            return
        used = {key for key, rest in self._names(prefix).items() if rest in taken}
        left = [key for key in self.tensors if key not in used and not key.endswith(COUNTER)]
        where = f" under {prefix[:-1]}" if prefix else ""
        rest = f" Left {len(left):,}: {some(_outline(left, used))}." if left else ""
        count = sum(not key.endswith(COUNTER) for key in used)
        say(f"Took {count:,} tensors{where} from {self.path.name} for {name}.{rest}")

    def misfit(self, name: str, cause: str) -> UserError:
        return UserError(f"model.weights: {self.path} does not fit {name}: {cause}")

    def _names(self, prefix: str) -> dict[str, str]:
        """The file's names that have this prefix, each with what follows it."""
        rests = {key: key.removeprefix(prefix) for key in self.tensors if key.startswith(prefix)}
        return {
            key: re.sub(WRAPPERS, "", rest) for key, rest in rests.items() if not re.match(WRAPPERS, rest)
        }

    def _faults(self, state: State, wanted: State) -> str:
        spare = [key for key in state if key not in wanted and not key.endswith(COUNTER)]
        lacking = [key for key in wanted if key not in state]
        faults = {
            "it lacks": lacking,
            "there is no place for": spare if self.from_run or lacking else misplaced(state, wanted),
            "the shapes differ in": [
                f"{key} ({list(state[key].shape)} there, {list(value.shape)} here)"
                for key, value in wanted.items()
                if key in state and state[key].shape != value.shape
            ],
        }
        return "; ".join(f"{fault} {some(keys, 3)}" for fault, keys in faults.items() if keys)


def misplaced(state: State, wanted: Collection[str]) -> list[str]:
    """The surplus tensors that belong to the backbone, and so show it to be another, such as a deeper one.

    They lie within one of its parts, or in a part that differs only in number. One linear layer is a head.
    """

    def part(key: str) -> str:
        return re.sub(r"\d+", "", key.partition(".")[0])

    parts = {part(key) for key in wanted}
    surplus = [key for key, value in state.items() if key not in wanted and value.is_floating_point()]
    inside = [key for key in surplus if part(key) in parts]
    layers = {key.rpartition(".")[0] for key in inside}
    is_head = len(layers) == 1 and any(key.endswith("weight") and state[key].dim() == 2 for key in inside)
    return [] if is_head else inside


def weights_file(setting: str | None) -> Path | None:
    if not setting or setting == RANDOM:
        return None
    whole = WeightsPath(setting).expanduser()
    if whole.exists() or "#" not in whole.name:
        return whole
    name, _, network = whole.name.rpartition("#")
    path = whole.with_name(name)
    path.network = network
    return path


def describe_file(path: Path) -> str:
    """What a result says of these weights. It tells apart two files of one name."""
    name = f"{path.name}#{network}" if (network := getattr(path, "network", "")) else path.name
    return f"{name} (sha256 {file_hash(path)[:12]})"


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise UserError(f"model.weights: there is no file {path}")
    if path.suffix.lower() != ".safetensors":
        return _foreign(path, read_torch_file(path))
    try:
        with safe_open(path, "pt") as file:
            from_run = "facts" in (file.metadata() or {})
        if not from_run:
            return _foreign(path, load_file(path))
    except SafetensorError as error:
        raise UserError(f"model.weights: {path} is damaged: {error}") from None
    tensors, facts = load_tensors(path)
    if "classes" not in facts:
        raise UserError(f"model.weights: {path} is not a run's model.safetensors or pretrained.safetensors")
    backbone = {key.removeprefix("backbone."): v for key, v in tensors.items() if key.startswith("backbone.")}
    return Weights(path, backbone, from_run=True, classes=facts["classes"])


def _foreign(path: Path, tensors: State) -> Weights:
    if not tensors:
        raise UserError(f"model.weights: {path} holds no tensors")
    network = getattr(path, "network", "")
    prefix = f"{network.removesuffix('.')}." if network else ""
    if prefix != "." and not any(key.startswith(prefix) for key in tensors):
        raise UserError(
            f"model.weights: {path} has nothing under {network}, only {some(_outline(tensors, []))}"
        )
    return Weights(path, tensors, network=prefix)


def _splits(key: str, start: str) -> Iterable[tuple[str, str]]:
    """Each way to read `key` as a prefix that begins with `start`, and a name. `.` allows no prefix."""
    for cut in [0] if start == "." else [0, *(dot.end() for dot in re.finditer(r"\.", key))]:
        prefix, rest = key[:cut], key[cut:]
        if (start == "." or prefix.startswith(start)) and not re.match(WRAPPERS, rest):
            yield prefix, re.sub(WRAPPERS, "", rest)


def _spellings(names: Collection[str]) -> Iterable[dict[str, str]]:
    """A module's names, and then the same without each wrapper that they all share."""
    spelling = {name: re.sub(WRAPPERS, "", name) for name in names}
    yield spelling
    while len({name.partition(".")[0] for name in spelling.values()}) == 1:
        spelling = {key: name.partition(".")[2] for key, name in spelling.items()}
        if not any("." in name for name in spelling.values()):
            break  # A bare `weight` would match any layer.
        yield spelling


def _same(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(torch.equal(v, second[key]) for key, v in first.items())


def _outline(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """`names` in brief: the shortest prefixes that none of `others` has."""
    shared = {key[: dot.start()] for key in others for dot in re.finditer(r"\.", key)}
    groups = defaultdict(list)
    for name in names:
        starts = [name[: dot.start()] for dot in re.finditer(r"\.|$", name)]
        groups[next((start for start in starts if start not in shared), name)].append(name)
    return [members[0] if len(members) == 1 else f"{start}.*" for start, members in groups.items()]
