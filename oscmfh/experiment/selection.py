"""`select`: choosing each method's parameters on held-out training rows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from oscmfh.experiment.config.schema import Config
from oscmfh.experiment.planning import ExperimentPlan, build_plan
from oscmfh.experiment.run_result import RunScores
from oscmfh.experiment.specs import Cell, Choice, MethodSpec, format_settings


def build_validation_plan(plan: ExperimentPlan) -> ExperimentPlan:
    """Return a plan with one method per candidate, whose dataset does not contain the test queries."""
    return build_plan(make_validation_config(plan.config), plan.loaded_dataset, list_candidates(plan.methods))


def make_validation_config(config: Config) -> Config:
    changes = {
        "select": None,
        "metrics": [config.select],
        "rounds": "last",
        "modes": ["online"],
        "timing": False,
        "floors": False,
    }
    return config.model_copy(update=changes)


def list_candidates(methods: Sequence[MethodSpec]) -> list[MethodSpec]:
    """Return one spec per candidate setting of each tuned method."""
    return [
        replace(
            spec, label=_format_label(spec, setting), changed=spec.changed | setting, tuned=[], candidates=[]
        )
        for spec in methods
        for setting in spec.candidates
    ]


def choose_settings(plan: ExperimentPlan, validation_scores: Mapping[Cell, RunScores]) -> list[Choice]:
    """Evaluate every candidate, and choose the best that neither failed nor collapsed for any seed."""
    config = plan.config
    scores = {
        (cell.label, cell.scenario, cell.bits, cell.seed): each for cell, each in validation_scores.items()
    }
    choices = []
    for spec, scenario, bits in itertools.product(plan.methods, config.scenario.scenarios, config.bits):
        candidates = []
        for setting in spec.candidates:
            keys = [(_format_label(spec, setting), scenario, bits, seed) for seed in config.seeds]
            value, is_collapsed = None, False
            if all(key in scores for key in keys):
                value = fmean(
                    mean
                    for key in keys
                    for (_, _, task, *_), mean in scores[key].means.items()
                    if task is None
                )
                is_collapsed = any(notes for key in keys for notes in scores[key].collapses.values())
            candidates.append(Choice(spec.label, scenario, bits, setting, value, is_collapsed))
        eligible = [choice for choice in candidates if choice.value is not None and not choice.collapsed]
        best = max(eligible, key=lambda choice: choice.value or 0.0, default=None)
        choices += [replace(choice, chosen=choice is best) for choice in candidates]
    return choices


def _format_label(spec: MethodSpec, setting: Mapping[str, object]) -> str:
    return f"{spec.label} {format_settings(setting)} (validation)"
