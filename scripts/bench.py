"""The benchmarks: `python -m scripts.bench COMMAND`.

`time` measures what users call, each beside a reference operation from the same run, on one thread. Inputs
are generated, in the shapes that they are named after, unless they are called real. Times are CPU seconds.
Memory is what a library call allocates, or what is resident in a command.
"""

import tempfile
from pathlib import Path

import click
from tabulate import tabulate
from threadpoolctl import threadpool_info, threadpool_limits

from oscmfh.experiment.environment import get_hardware, get_versions
from scripts.benchmarks import (
    commands,
    embedding,
    features,
    index_quality,
    index_speed,
    large_streams,
    loading,
    release,
    scoring,
    suite,
    training,
)
from scripts.benchmarks.measure import Measurement

SECTIONS = {
    "startup": commands.measure_startup,
    "training-targets": training.measure_targets,
    "scoring-targets": scoring.measure_targets,
    "grids": commands.measure_grids,
    "experiments": commands.measure_experiments,
    "reports": features.measure_reports,
    "user-methods": features.measure_user_methods,
    "external-codes": features.measure_external_codes,
    "persistence": features.measure_persistence,
    "preparation": features.measure_preparation,
    "recent-methods": training.measure_recent_methods,
    "index": index_speed.measure_operations,
    "index-catalogue": index_speed.measure_catalogue,
    "formats": loading.measure_formats,
    "embedding-formats": loading.measure_embedding_formats,
    "text-files": loading.measure_text_files,
    "metrics": scoring.measure_metrics,
    "baselines": scoring.measure_baselines,
    "shapes": training.measure_shapes,
    "long-stream": training.measure_long_stream,
    "scaling": commands.measure_scaling,
    "configs": commands.measure_configs,
}
HEADERS = ["feature", "input", "interface", "seconds", "peak MB", "reference", "seconds", "ratio", "limit"]


def format_row(measurement: Measurement) -> list[str]:
    cost = measurement.cost
    limit = "" if measurement.limit is None else f"{measurement.limit:.3g}"
    return [
        measurement.feature,
        measurement.input,
        cost.interface,
        f"{cost.seconds:.3g}",
        f"{cost.peak_bytes / 1e6:.0f}" if cost.peak_bytes else "",
        measurement.reference,
        f"{measurement.reference_seconds:.3g}",
        f"{measurement.ratio:.3g}",
        limit + " MISSED" * measurement.exceeds_limit,
    ]


@click.command("time")
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
def time_sections(sections: tuple[str, ...]) -> None:
    """Time these sections, or all. The exit status is 1 if a ratio exceeds its limit."""
    threadpool_limits(1)
    blas = {pool.get("architecture") for pool in threadpool_info() if pool["user_api"] == "blas"}
    print(get_hardware(), get_versions(), f"BLAS kernels: {blas}", sep="\n")
    has_missed_limit = False
    for name in sections or SECTIONS:
        print(f"\n{name}, by descending ratio", flush=True)
        measurements: list[Measurement] = []
        try:
            with tempfile.TemporaryDirectory() as directory:
                measurements += SECTIONS[name](Path(directory))
        finally:  # An interrupted section still prints its completed rows.
            measurements.sort(key=lambda each: -each.ratio)
            print(tabulate(map(format_row, measurements), HEADERS, disable_numparse=True), flush=True)
        has_missed_limit |= any(each.exceeds_limit for each in measurements)
    raise SystemExit(has_missed_limit)


main = click.Group(
    help=__doc__,
    commands={
        "time": time_sections,
        "embed": embedding.main,
        "index-quality": index_quality.main,
        "large-streams": large_streams.main,
        "release": release.main,
        "tables": suite.main,
    },
)

if __name__ == "__main__":
    main()
