"""The entries of a comparison: which method is scored on which run, and with which settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from dist_msml.core.errors import UserError
from dist_msml.core.plugins import is_plugin
from dist_msml.evaluation.feature_cache import weights_hash
from dist_msml.methods import FeatureMethod, Method, resolve
from dist_msml.runs.folder import RunFolder
from dist_msml.runs.trained import TrainedRun, load_trained, own_parameters, require_start
from dist_msml.settings import Settings
from dist_msml.settings.identity import differences, same_method
from dist_msml.settings.recipes import overridden
from dist_msml.settings.values import known_keys, to_values

MOST_KEYS = 2  # in a label that tells two runs of one method apart


class NamedRow(NamedTuple):
    """A row that the user asks for by name."""

    name: str
    runs: Sequence[Path]
    overrides: Sequence[str]


@dataclass(frozen=True, eq=False)
class Entry:
    label: str
    run: Path
    overrides: tuple[str, ...]
    #: The run's, with those overrides.
    settings: Settings
    #: The values to try, by key under `method.`.
    space: dict[str, tuple[Any, ...]]
    #: Whether the method would learn from meta-training, and has had none.
    untrained: bool
    #: Whether the user has named the runs of its row.
    joined: bool = False


def short_name(method: str) -> str:
    return method.rpartition(":")[2]


def plan_entries(
    runs: Sequence[Path], methods: Sequence[str], rows: Sequence[NamedRow], overrides: Sequence[str]
) -> tuple[list[Entry], list[str]]:
    """Each run's own method and each of `methods`, then the named rows; and notes on what is left out."""
    planner = _Planner([*runs, *(run for row in rows for run in row.runs)], methods, rows, overrides)
    named = [planner.named(row, run) for row in rows for run in row.runs or runs]
    entries: list[Entry] = []
    for run in runs:
        entries += filter(None, [planner.own(run), *(planner.other(run, name) for name in methods)])
    for name, note in planner.refused:
        if not any(entry.settings.method.name == name for entry in entries):
            raise UserError(note)
    # A row that only gives a name takes the place of the one without.
    renamed = {(entry.run, entry.overrides): entry for entry in named}
    entries = [renamed.get((entry.run, entry.overrides), entry) for entry in entries]
    return list(dict.fromkeys(entries + named)), [*(note for _, note in planner.refused), *planner.repeats]


class _Planner:
    def __init__(
        self, runs: Sequence[Path], methods: Sequence[str], rows: Sequence[NamedRow], overrides: Sequence[str]
    ) -> None:
        self.stored = {run: RunFolder(run).settings() for run in runs}
        #: Each run's method. A plug-in that has moved is given at its new address.
        self.names = {
            run: next((name for name in methods if same_method(name, own)), own)
            for run, settings in self.stored.items()
            for own in [settings.method.name]
        }
        every = [*self.names.values(), *methods, *filter(None, map(_method_of, rows))]
        self.methods = list(dict.fromkeys(every))
        self.shared, self.given = _routed(overrides, self.methods)
        self.refused: list[tuple[str, str]] = []
        self.repeats: dict[str, None] = {}
        self._backbones: dict[tuple[Any, ...], Path] = {}

    def own(self, run: Path) -> Entry:
        name = self.names[run]
        keys, values = self._contested(run), to_values(resolve(self._as_named(run)))
        shown = ", ".join(f"{key.removeprefix('method.')}={values.get(key)}" for key in keys)
        return self._entry(self._label(name) + f" ({shown})" * (0 < len(keys) <= MOST_KEYS), run, name)[0]

    def other(self, run: Path, name: str) -> Entry | None:
        """Another method than the run's own, on its backbone."""
        if name == self.names[run]:
            return None
        try:
            entry, loaded = self._entry(self._label(name), run, name)
            if entry.untrained:
                if any(self.names[other] == name and it.train.steps for other, it in self.stored.items()):
                    return None  # its row is that of the run that trained it
                require_start(loaded)
        except UserError as error:
            self.refused.append((name, f"{name} cannot be scored on {run}: {error}"))
            return None
        backbone, data = loaded.method.backbone, loaded.settings.data.model_dump_json(exclude={"path"})
        key = (name, backbone.definition, weights_hash(backbone), data, loaded.data_hash)
        if (first := self._backbones.setdefault(key, run)) == run:
            return entry
        self.repeats[f"{run} has the backbone of {first}, so other methods are scored there, once."] = None
        return None

    def named(self, row: NamedRow, run: Path) -> Entry:
        name = _method_of(row) or self.names[run]
        own = [override for override in row.overrides if not override.startswith("method.name=")]
        try:
            if fixed := [text for text in own if not text.startswith(("method.", "model.", "data."))]:
                raise UserError(f"{fixed[0]} must be the same for all rows: give it before any --row")
            if any(text.startswith("data.path=") for text in own):
                raise UserError("all rows are scored on the same data: name it with --data")
            entry, loaded = self._entry(row.name, run, name, own)
            if entry.untrained and name != self.names[run]:
                require_start(loaded)
        except UserError as error:
            raise UserError(f"--row {row.name}: {error}") from None
        return replace(entry, joined=bool(row.runs))

    def _entry(self, label: str, run: Path, name: str, more: Sequence[str] = ()) -> tuple[Entry, TrainedRun]:
        chosen, is_own = (
            (*self.shared, f"method.name={name}", *self.given[name], *more),
            name == self.names[run],
        )
        loaded = load_trained(run, chosen)
        untrained = _learns(loaded.method) and not (is_own and self.stored[run].train.steps)
        fixed = {*(text.partition("=")[0] for text in chosen), *(self._contested(run) if is_own else ())}
        space = {k: v for k, v in loaded.method.search_space.items() if f"method.{k}" not in fixed}
        return Entry(label, run, chosen, loaded.settings, space, untrained), loaded

    def _as_named(self, run: Path) -> Settings:
        return RunFolder(run).settings([f"method.name={self.names[run]}"])

    def _contested(self, run: Path) -> list[str]:
        """The method's keys that set this run apart from another of its method. Tuning must not undo them."""
        ours = resolve(self._as_named(run))
        rivals = (
            resolve(self._as_named(other)) for other in self.names if self.names[other] == self.names[run]
        )
        return sorted({key for it in rivals for key in differences(ours, it) if key.startswith("method.")})

    def _label(self, method: str) -> str:
        """A plug-in goes by its class's name, unless another has the same."""
        return (
            short_name(method) if [*map(short_name, self.methods)].count(short_name(method)) == 1 else method
        )


def _method_of(row: NamedRow) -> str | None:
    return dict(text.partition("=")[::2] for text in row.overrides).get("method.name")


def _routed(overrides: Sequence[str], methods: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Those for every entry, and those for each method.

    `method.KEY=VALUE` is for each method that has the key, and `NAME.KEY=VALUE` for that method.
    """
    kinds = {name: type(resolve(overridden({"method.name": name})).method) for name in methods}
    shared, given = [], {name: list[str]() for name in methods}
    for override in sorted(overrides, key=lambda text: not text.startswith("method.")):  # NAME.KEY wins
        section, _, rest = override.partition(".")
        key = rest.partition("=")[0].partition(".")[0]
        takers = [name for name in methods if short_name(name) == section]
        if (section, key) == ("method", "name"):
            raise UserError(f"{override}: name the methods with --methods")
        if section == "method":
            takers = [name for name in methods if key in kinds[name].model_fields]
            if not takers:
                keys = sorted({key for kind in kinds.values() for key in known_keys(kind, "method.")})
                raise UserError(f"none of these methods has method.{key}. They have: {', '.join(keys)}.")
        for name in takers:
            given[name].append(f"method.{rest}")
        if not takers:
            shared.append(override)
    return shared, given


def _learns(method: Method) -> bool:
    """A user's head that has no parameters is whole without training, even if it does not say so."""
    plain_head = is_plugin(method.settings.name) and isinstance(method, FeatureMethod)
    return method.meta_trains and not (plain_head and not own_parameters(method))
