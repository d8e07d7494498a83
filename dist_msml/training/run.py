"""A whole run: pretrain, meta-train, choose a checkpoint, test it once. It resumes at any point."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from dist_msml.core.plugins import code_hash
from dist_msml.core.stop import StopRequest
from dist_msml.core.tensor_file import save_tensors
from dist_msml.core.world import World, join_world
from dist_msml.data.pool import Pool
from dist_msml.evaluation.fitting import fit_on_base_classes
from dist_msml.evaluation.interval import ci95
from dist_msml.evaluation.linear_probe import linear_probe_accuracy
from dist_msml.evaluation.results import final_scores, headline, summarise
from dist_msml.evaluation.sample import sample_episode
from dist_msml.evaluation.scoring import NotFiniteError, Scorer
from dist_msml.methods import Method
from dist_msml.runs.folder import RunFolder, read_json, write_json
from dist_msml.runs.metrics import MetricsFile
from dist_msml.runs.migration import upgraded_names
from dist_msml.settings import EvalSettings, Settings
from dist_msml.training.extension import keep_pretraining
from dist_msml.training.job import Job
from dist_msml.training.loop import Loop
from dist_msml.training.objectives.episodes import MetaTraining
from dist_msml.training.objectives.pretraining import Pretraining, calibrate
from dist_msml.training.plan import Plan, make_plan
from dist_msml.training.start import starting_point
from dist_msml.training.tracker import Tracker


def train(settings: Settings) -> dict[str, Any]:
    """Run, or resume, what the settings describe, and return what results.json holds."""
    return train_in_folder(settings)[0]


def train_in_folder(settings: Settings) -> tuple[dict[str, Any], RunFolder]:
    with join_world(settings) as world, ExitStack() as stack:
        plan = make_plan(settings, world)
        assert plan.settings.run.dir
        folder = RunFolder(plan.settings.run.dir)
        world.from_leader(lambda: stack.enter_context(folder.claimed(plan.settings)))
        job = Job(
            plan.settings,
            world,
            plan.dataset,
            folder,
            world.from_leader(lambda: starting_point(plan, folder)),
            StopRequest(world),
        )
        results = world.from_leader(lambda: read_json(folder.results) if folder.results.exists() else None)
        if not (already := bool(results)):
            _keep_precision(job)
            world.from_leader(lambda: _open_records(job))
            try:
                with job.stop.listening(), job.world.arithmetic():
                    results = _Run(job, plan).finish()
            finally:
                if job.tracker:
                    job.tracker.finish(
                        "finished" if results else "stopped" if job.stop.received else "failed"
                    )
        assert results
        world.say(closing_words(results, folder, already))
        return results, folder


def closing_words(results: dict[str, Any], folder: RunFolder, already: bool) -> str:
    again = f"The run in {folder.path} has finished already.\n" * already
    return f"{again}{headline(results)}\nResults: {folder.results}"


def _keep_precision(job: Job) -> None:
    """A run that resumes on other hardware goes on in the precision that it began in."""
    began = job.progress.precision = job.progress.precision or job.world.precision
    if began != job.world.precision:
        slow = " This hardware emulates bf16, which is slow." * (began == "bf16")
        job.world.say(f"The run began in {began} and keeps it, though precision=auto differs here.{slow}")
        job.world = replace(job.world, bf16=began == "bf16")


def _open_records(job: Job) -> None:
    job.folder.write_config(job.settings)
    job.metrics = MetricsFile(job.folder.metrics, job.progress.metrics_bytes)
    job.tracker = Tracker(job.settings.wandb, job.folder)


class _Run:
    def __init__(self, job: Job, plan: Plan) -> None:
        self.job, self.plan, self.progress = job, plan, job.progress
        self.settings: Settings = job.settings
        self.world: World = job.world
        self.method: Method = plan.method.to(job.world.device)

    def finish(self) -> dict[str, Any]:
        progress = self.progress
        self.world.say(self.plan.describe(self.world))
        if progress.step or progress.phase == "train":
            self.world.say(f"Resuming from {progress.phase} step {progress.step}.")
        if progress.phase == "pretrain":
            self._pretrain()
        else:
            self._load(self.method)
        self._meta_train()
        vars(self).pop("pool", None)  # the test does not need the training images
        return self._test()

    @cached_property
    def pool(self) -> Pool:
        data = self.settings.data
        return Pool(self.job.dataset, data.training_splits, data, data.training_budget, self.world.device)

    def _load(self, model: nn.Module) -> None:
        """Take the weights that the job starts from. A fresh one has only those of the backbone."""
        state = self.job.state
        model.load_state_dict(model.state_dict() | upgraded_names(state.weights, model))
        state.weights, state.optimizer, state.best = (
            {},
            upgraded_names(state.optimizer, model),
            upgraded_names(state.best, model),
        )

    def _pretrain(self) -> None:
        job, settings, backbone = self.job, self.settings, self.method.backbone
        if self.plan.pretrains:
            with backbone.pooled():
                phase = Pretraining(
                    backbone, self.pool, settings.pretrain, settings.data, settings.seed, self.world
                )
                self._load(phase.update.model)
                Loop(job, phase).run()
                self.world.from_leader(lambda: keep_pretraining(job.folder, settings.pretrain))
                phase.update.model.zero_grad()
                self._linear_probe()
            weights, facts = backbone.state_dict(prefix="backbone."), asdict(self.progress.provenance)
            facts |= {"data_hash": job.dataset.data_hash, "code_hash": code_hash([settings.model.backbone])}
            self.world.from_leader(lambda: save_tensors(job.folder.pretrained, weights, facts))
        else:
            self._load(self.method)
            if self.plan.calibrates:
                calibrate(backbone, self.pool, settings.data, settings.seed)
        if self.method.fits_base_classes:
            fit_on_base_classes(self.method, self.pool, settings.data, self.world, job.stop.check)
        self.progress.phase, self.progress.step, self.progress.totals = "train", 0, []
        if settings.train.steps or self.method.fits_base_classes:
            self._note_training_classes()
        job.save(self.method)

    def _note_training_classes(self) -> None:
        self.progress.provenance.classes = sorted({*self.progress.provenance.classes, *self.plan.classes})

    def _linear_probe(self) -> None:
        if not (split := self.plan.probe_split):
            return
        data, job = self.settings.data, self.job
        pool = Pool(job.dataset, [split], data, data.scoring_budget, self.world.device)
        accuracy = self.progress.transfer_accuracy = linear_probe_accuracy(
            self.method.backbone, pool, data, job.stop
        )
        if accuracy is not None:
            self.world.say(f"Linear probe: {accuracy:.1f}% on the novel {split} classes.")

    def _meta_train(self) -> None:
        job, settings = self.job, self.settings
        if not settings.train.steps:
            return
        self._note_training_classes()  # a run that is extended may have had no steps
        scorer = None
        if self.plan.validates(self.progress.provenance):
            scorer = self._scorer(
                settings.eval.model_copy(update={"split": "val", "episodes": settings.eval.val_episodes})
            )
        elif "val" in job.dataset.splits and "val" not in settings.data.training_splits:
            self.world.say("The backbone has seen validation classes, so the last checkpoint is taken.")
        sections = settings.train, settings.train_episode, settings.data, settings.seed
        phase = MetaTraining(self.method, self.pool, *sections, self.world, job.stop.check)
        Loop(job, phase, partial(self._validate, scorer)).run()
        # After the last checkpoint, since a longer run would not validate here: see extension.py.
        self._validate(scorer, last=True)

    def _scorer(self, which: EvalSettings, settled: bool = False) -> Scorer:
        job, settings = self.job, self.settings
        return Scorer(
            job.dataset, which, settings.episode, settings.data, self.world, job.stop.check, settled=settled
        )

    def _validate(self, scorer: Scorer | None, last: bool = False) -> None:
        progress, step = self.progress, self.progress.step
        due = last or step % self.settings.eval.val_every == 0
        if not (scorer and due) or progress.validated_step == step:
            return
        try:
            scores = scorer.score(self.method)
        except NotFiniteError:
            raise self.job.diverged("validation loss is") from None
        accuracy = float(scores.final.mean())
        row = {
            "phase": "val",
            "step": step,
            "loss": scores.loss,
            "accuracy": accuracy,
            "ci95": ci95(scores.final),
        }
        if scores.cosine is not None:
            row["cosine_accuracy"] = float(scores.cosine.mean())
        self.job.log(row | {"accuracy_by_step": scores.curve()})
        self.world.say(f"Validation at step {step}: {accuracy:.2f}%")
        progress.validated_step = step
        if progress.best_accuracy is None or accuracy >= progress.best_accuracy:
            progress.best_step, progress.best_accuracy = step, accuracy
            self.job.state.best = self._trained_weights() if self.world.leader else {}

    def _trained_weights(self) -> dict[str, Tensor]:
        weights = self.method.state_dict()  # whole, even where the parameters are sharded
        trained = (name for name, parameter in self.method.named_parameters() if parameter.requires_grad)
        return {name: weights[name].to("cpu", copy=True) for name in trained}

    def _test(self) -> dict[str, Any]:
        job, settings, progress = self.job, self.settings, self.progress
        self.method.load_state_dict(self.method.state_dict() | self.world.from_leader(lambda: job.state.best))
        scorer = self._scorer(settings.eval, settled=True)
        scores = final_scores(scorer, self.method)
        results = summarise(scores, scorer, progress.provenance, progress.code_hash) | {
            "reused_hash": progress.reused_hash,
            "step": progress.step if progress.best_step is None else progress.best_step,
            "val_accuracy": progress.best_accuracy,
            "transfer_accuracy": progress.transfer_accuracy,
        }

        def write() -> None:
            save_tensors(job.folder.model, self.method.state_dict(), asdict(progress.provenance))
            write_json(job.folder.episodes, {"accuracy": scores.final.round(4).tolist()})
            assert scores.first is not None
            write_json(job.folder.sample, sample_episode(scorer, scores.first))
            write_json(job.folder.results, results, indent=2)

        self.world.from_leader(write)
        return results
