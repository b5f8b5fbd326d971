"""Saved results with different presentation settings."""

from collections.abc import Callable
from dataclasses import replace

from oscmfh.experiment.result_set import ResultSet
from oscmfh.experiment.storage.manifest import Manifest


def override_presentation(results: ResultSet, title: str, **report_settings: object) -> ResultSet:
    """Return `results` with the config's `title` and keys of its `report` section replaced."""

    def override(manifest: Manifest) -> dict[str, object]:
        report = manifest.config.report.model_copy(update=report_settings)
        return {"config": manifest.config.model_copy(update={"title": title, "report": report})}

    return _update_manifests(results, override)


def exclude_grouped_methods(results: ResultSet) -> ResultSet:
    """Return `results` without the methods that have a `group`: in the paper's configs, those not in it."""
    return _update_manifests(results, lambda manifest: {"rows": [s for s in manifest.rows if not s.group]})


def _update_manifests(results: ResultSet, get_update: Callable[[Manifest], dict[str, object]]) -> ResultSet:
    sources = [
        replace(source, manifest=source.manifest.model_copy(update=get_update(source.manifest)))
        for source in results.sources
    ]
    return ResultSet(sources, results.frames)
