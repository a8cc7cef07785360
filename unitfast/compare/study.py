"""A comparison in a folder: its jobs, and its results once they are done."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ultralytics.utils.torch_utils import select_device

from unitfast.bgyolo.guidance import check_detector
from unitfast.compare import cost, plot, scheduler, tables
from unitfast.compare.job import Job, Test
from unitfast.compare.methods import KINDS, PARTICULAR, Method
from unitfast.compare.results import Results, Row
from unitfast.compare.water import SHIFTS
from unitfast.integrations.ultralytics import runs
from unitfast.integrations.ultralytics.data import prepare_data, read_data
from unitfast.integrations.ultralytics.lock import locked
from unitfast.io.outputs import OutputFiles

FILES = ("table.md", "table.csv", "runs.csv", "plot.png")
# No early stopping either, so every run has the same length.
_SCHEDULE: dict[str, Any] = {"val": False, "plots": False}


def _check_unique(what: str, values: Sequence[object]) -> None:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ValueError(f"{what} {value} is given twice")


class Study:
    """Checks all that it is given, and writes nothing to `folder` until `run`.

    Args:
        model: As in `unitfast train`. `{seed}` in it stands for each run's seed.
        settings: For every method that has a use for them. `split` is the one that is scored, and the runs
            share out the devices in `device`.
        test_on: Other data sets; "haze" or "cast"; or both, as in "haze:DATA".
    """

    def __init__(
        self,
        folder: Path,
        data: str,
        model: str,
        methods: Sequence[Method],
        seeds: Sequence[int],
        settings: Mapping[str, Any],
        test_on: Sequence[str] = (),
        overwrite: bool = False,
    ) -> None:
        self.folder, self.data, self.model, self.methods, self.seeds = folder, data, model, methods, seeds
        self.common, self.overwrite = _SCHEDULE | dict(settings), overwrite
        named = self.common.pop("device", None)
        self.devices: list[str | None] = [name.strip() for name in named.split(",")] if named else [None]
        self.split = self.common.pop("split", "val")
        self._check(test_on)
        self.outputs = OutputFiles("compare", overwrite)
        for name in FILES:
            self.outputs.check(folder / name)
        self.tests = self._staged_tests(test_on)

    def _start(self, seed: int) -> str:
        return self.model.replace("{seed}", str(seed))

    def _check(self, test_on: Sequence[str]) -> None:
        _check_unique("the seed", self.seeds)
        _check_unique("the test", test_on)
        _check_unique("the method", [method.label for method in self.methods])
        _check_unique("the method", [method.name for method in self.methods])
        if "seed" in self.common or min(self.seeds) < 0:
            raise ValueError("give the seeds as in --seeds 0 1 2")
        used = set[str]().union(*(KINDS[method.kind] for method in self.methods))
        if idle := sorted(self.common.keys() & (PARTICULAR - used)):
            raise ValueError(f"{', '.join(idle)} would have no effect with these methods")
        # An absent device would take run after run, and fail each at once.
        if accelerators := sorted({name for name in self.devices if name and name.lower() != "cpu"}):
            select_device(",".join(accelerators), verbose=False)
        for method in self.methods:
            method.check(self.common)
        for start in dict.fromkeys(map(self._start, self.seeds)):
            if (yolo := runs.load_start(start)).task != "detect":
                raise ValueError(f"compare scores detection models, but {start} is for {yolo.task}")
            if any(method.kind == "bg-yolo" for method in self.methods):
                check_detector(yolo.model, start)

    def _staged_tests(self, others: Sequence[str]) -> dict[str, Test]:
        names = read_data(runs.training_data(self.data, self.common)).names
        classes: dict[str, Any] = {
            "names": None if self.common.get("single_cls") else names,
            "trained_with": self.common.get("rename"),
        }
        holdout = self.common.get("holdout") if self.split == "val" else None
        own = Test(prepare_data(self.data, split=self.split, holdout=holdout, **classes), self.split)
        has_val = self.split != "val" or "val" in read_data(self.data).splits
        title = "held-out training images" if holdout else self.split if has_val else "test"
        tests = {title: own}
        for name in others:
            key = f"./{name}" if name == title else name
            shift, _, data = name.partition(":") if name.partition(":")[0] in SHIFTS else (None, "", name)
            test = Test(prepare_data(data, **classes), "val") if data else own
            tests[key] = test._replace(shift=shift)
        return tests

    def job(self, method: Method, seed: int, scored: bool = True) -> Job:
        teacher = method.teacher(self.common)
        return Job(
            title=f"{method.label}, seed {seed}",
            folder=self.folder / method.name / f"seed-{seed}",
            kind=method.kind,
            data=self.data,
            model=self._start(seed),
            settings=method.settings(self.common) | {"seed": seed},
            tests=tuple(self.tests.values()) if scored else (),
            teacher=self.job(teacher, seed, scored=False) if teacher else None,
            overwrite=self.overwrite,
        )

    def _jobs(self) -> list[Job]:
        """Seed by seed, so that a study that is cut short has whole pairs."""
        jobs: dict[Path, Job] = {}
        for job in (self.job(method, seed) for seed in self.seeds for method in self.methods):
            if job.teacher:
                jobs.setdefault(job.teacher.folder, job.teacher)
            jobs[job.folder] = job
        return list(jobs.values())

    def _results(self) -> Results:
        jobs = [[self.job(method, seed) for seed in self.seeds] for method in self.methods]
        scored = next(iter(self.tests.values()))
        pictures = [sample.image for sample in read_data(scored.data).splits[scored.split].samples]
        costs = cost.measure([own[0].weights for own in jobs], pictures, self.devices[0])
        rows = []
        for method, own, measured in zip(self.methods, jobs, costs, strict=True):
            stored = [job.scores() or {} for job in own]
            scores = {title: [each[test] for each in stored] for title, test in self.tests.items()}
            rows.append(Row(method.label, scores, [job.training_seconds() for job in own], measured))
        plain = (row for row, method in zip(rows, self.methods, strict=True) if method.kind == "plain")
        return Results(self._caption(), self.seeds, rows, next(plain, None))

    def _caption(self) -> str:
        unsaid = {*_SCHEDULE, *runs.FREE_ON_RESUME}  # finished runs may have had other values
        given = [f"{name}={value}" for name, value in self.common.items() if name not in unsaid]
        request = ", ".join([f"{self.model} on {self.data}", *given])
        seeds = ", ".join(map(str, self.seeds))
        over = (
            f"Mean ± standard deviation over the seeds {seeds}" if self.seeds[1:] else f"Seed {seeds} alone"
        )
        device = select_device(self.devices[0], verbose=False)
        return f"{request}. COCO's scores of the last epoch. {over}. FPS is on {device}."

    def run(self) -> str:
        """Trains and scores what is not done yet, writes `FILES`, and returns the Markdown."""
        with locked(self.folder):
            if failures := scheduler.run(self._jobs(), self.devices):
                raise ValueError("\n  ".join(["these runs failed, so no table is written:", *failures]))
            results = self._results()
            texts = [tables.markdown(results), tables.summary_csv(results), tables.runs_csv(results)]
            contents = [*(text.encode(errors="backslashreplace") for text in texts), plot.png(results)]
            for name, content in zip(FILES, contents, strict=True):
                with self.outputs.writing(self.folder / name) as file:
                    file.write_bytes(content)
        return texts[0]
