import pytest

from oscmfh import InputError
from oscmfh.experiment.config.bundled import list_bundled_configs
from oscmfh.experiment.config.yaml_parser import parse_overrides
from oscmfh.experiment.loading import load_config
from oscmfh.experiment.method_specs import build_method_specs
from tests.support import run_cli

CANONICAL = """\
dataset: demo
methods: [oscmfh-u, {name: oscmfh, gamma: 0.001}]
bits: [32]
seeds: [0, 1]
metrics: [map]
"""


def load_text(tmp_path, text, *assignments):
    path = tmp_path / "mine.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(path, parse_overrides(assignments))


def load_specs(tmp_path, methods):
    return build_method_specs(load_text(tmp_path, f"dataset: demo\nmethods: {methods}"))


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL.replace("0.001", "1e-3"),
        CANONICAL.replace("[32]", "32").replace("[map]", "mAP").replace("[0, 1]", "2"),
        CANONICAL.replace("[0, 1]", "0, 1, 1"),
        CANONICAL.replace("oscmfh-u", "OSCMFH-U").replace("demo", "Demo").replace("gamma", "Gamma"),
        CANONICAL.replace("bits", "Bits") + "Rounds: Last\nchunk-size:\n",
        CANONICAL.replace("{name: oscmfh, gamma: 0.001}", "{<<: {name: oscmfh, gamma: 5}, gamma: 0.001}"),
        "\ufeff---\n" + CANONICAL.replace("\n", "\r\n"),
        CANONICAL.encode("utf-16"),
    ],
)
def test_equivalent_spellings_give_equal_configs(tmp_path, text):
    expected, actual = load_text(tmp_path, CANONICAL), load_text(tmp_path, text)
    assert build_method_specs(actual) == build_method_specs(expected)
    assert actual.model_dump(exclude="methods") == expected.model_dump(exclude="methods")


EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset: demo\nbitz: 3", "unknown key 'bitz'; did you mean 'bits'"),
        (
            "dataset: demo\nmethods: [oscmhf]",
            "methods: item 1: unknown method 'oscmhf'; did you mean 'oscmfh'",
        ),
        ("dataset: demo\nmethods: [{name: oscmfh, gama: 1}]", "did you mean 'gamma'"),
        ("dataset: demo\nmethods: [{name: oscmfh, lambda: 2}]", "lambda should be less than 1"),
        ("dataset: demo\nmethods: [{name: oscmfh, gamma: nan}]", "gamma should be a finite number"),
        ("dataset: demo\nmethods: [{name: oscmfh, gamma: []}]", "gamma is an empty list"),
        ("dataset: demo\nmethods: [{name: oscmfh, bits: 8}]", "top level"),
        ("dataset: demo\nmethods: [{gamma: 1}]", "item 1: name: this key is missing"),
        ("dataset: demo\nmethods: [oscmfh, OSCMFH]", "'oscmfh' is listed twice"),
        ("dataset: demo\nmethods: [{name: oscmfh, mu: 1, parameters: {mu: 2}}]", "mu is given both"),
        ("dataset: demo\nmethods: [{name: oscmfh, parameters: 2}]", "expected `name: value` pairs, not '2'"),
        ("dataset: demo\nmethods: [./absent.py:Fade]", "item 1: .*absent.py: there is no such file"),
        ("dataset: demo\nmethods: [{codes: a.mat}]", "item 1: label: .* need one"),
        ("dataset: demo\nmethods: [{codes: a.mat, label: A, gamma: 1}]", "no `gamma`"),
        ("dataset: demo\nmethods: [{label: A, codes: out/{bits}.mat}]", "line 2: .* braces in quotes"),
        ("dataset: demo\ndatasets: [wiki]", "either `dataset` or `datasets`"),
        ("datasets: [demo, {pth: a}]", "datasets: item 2: unknown key 'pth'"),
        ("dataset: demo\nscenario: {label_noise: 20}", "scenario: label_noise: item 1: should be less"),
        ("dataset: demo\nscenario: {hidden_labels: nan}", "scenario: hidden_labels: item 1: should be"),
        ("dataset: demo\nscenario: {noise: 0.2}", "scenario: unknown key 'noise'"),
        ("dataset: demo\nselect: pr", "select: specify one metric"),
        ("dataset: demo\nselect: map\nscenario: {split: random}", "another seed's test queries"),
        ("dataset: demo\nfeatures: units", "features: should be 'auto'"),
        ("dataset: demo\nreport: {ours: mesh}", "report: ours: unknown row 'mesh'"),
        ("dataset: demo\nbits: 16\nBits: 32", "line 3: the key 'bits' is repeated"),
        ("dataset: demo\nbits: [16, 3]", "bits: item 2: should be greater than or equal to 4"),
        ("dataset: demo\nseeds: 0", "seeds: specify a count"),
        ("dataset: demo\nseeds: 99999999999999", "seeds: specify a count"),
        ("dataset: demo\nseeds: 90000", "360,000 runs, above the limit"),
        ("dataset: demo\nmetrics: [mpa]", "unknown metric 'mpa'"),
        ("dataset: demo\ndatabase: lerned", "database: should be 'learned'"),
        ("dataset: demo\nrounds: [99]", "only 8 chunks"),
        ("dataset: demo\nvalidation: 4000", "validation: queries must be between 1 and 3,999"),
        ("dataset: wikki", "did you mean 'wiki'"),
        ("dataset: {path: a.mat, querys: 3}", "dataset: unknown key 'querys'; did you mean 'queries'"),
        ("bits: 16", "dataset: this key is missing"),
        ("", "start with `dataset: wiki`"),
        ("title:\xa0a\ndataset: demo", "no-break spaces"),
        ("dataset:\n\tpath: a", "line 2.*not tabs"),
        ("dataset: !!python/object/apply:os.getcwd []", "specify a dataset name"),
        ("a: &a [*a]", "nest more than 20"),
        pytest.param("[" * 5000, "nest more than 20", id="deep"),
        pytest.param(EXPONENTIAL_ALIASES, "expand to more than", id="aliases"),
        pytest.param("#" * 300_000, "at most 256 KB", id="large"),
        (b"title: caf\xe9 x", "UTF-8"),
    ],
)
def test_invalid_config_gives_one_line_error(tmp_path, text, message):
    path = tmp_path / "mine.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    result = run_cli("run", path, "--out", tmp_path / "out", status=2)
    with pytest.raises(InputError, match=f"mine.yaml: .*{message}"):
        raise InputError(result.stderr)
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_nested_and_inline_parameters_are_merged(tmp_path):
    methods = "[{name: oscmfh, gamma: 5, parameters: {mu: 2, lambda: [0.3, 0.2]}}]"
    specs = load_specs(tmp_path, methods)
    assert [spec.changed for spec in specs] == [
        {"gamma": 5, "mu": 2, "lambda": value} for value in (0.3, 0.2)
    ]


def test_labels_remain_strings(tmp_path):
    entries = ", ".join(f"{{name: oscmfh, label: {label}}}" for label in ("no", "010", "1e-3", "2024-01-01"))
    specs = load_specs(tmp_path, f"[{entries}]")
    assert [spec.label for spec in specs] == ["no", "010", "1e-3", "2024-01-01"]


def test_lists_expand_to_sweeps_with_unique_labels(tmp_path):
    methods = "[{name: oscmfh, mu: [1, 2], specific: [true, no]}, oscmfh, {name: oscmfh, gamma: 1e-1}]"
    assert [spec.label for spec in load_specs(tmp_path, methods)] == [
        *(f"oscmfh mu={mu} specific={specific}" for mu in (1, 2) for specific in ("true", "false")),
        "oscmfh",
        "oscmfh gamma=0.1",
    ]


def test_overridden_paths_are_relative_to_working_directory(tmp_path):
    assert (
        load_text(tmp_path, "dataset: a.mat", "dataset.queries=5", "bits=8,16").origin.data_directory
        == tmp_path
    )
    changed = load_text(tmp_path, CANONICAL, "dataset=b.mat", "dataset.queries=5", "bits=8,16")
    assert (changed.dataset.path, changed.dataset.queries) == ("b.mat", 5)
    assert changed.bits == [8, 16]
    assert changed.origin.data_directory != tmp_path
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_overrides(["bits"])


@pytest.mark.parametrize("name", list_bundled_configs())
def test_bundled_configs_load_by_name(name):
    rows = [line.split(maxsplit=1) for line in run_cli("configs").stdout.splitlines()]
    assert [name, load_config(name).title] in rows
    assert run_cli("configs", name).stdout == list_bundled_configs()[name].read_text()
