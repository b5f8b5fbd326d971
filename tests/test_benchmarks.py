from click.testing import CliRunner

from scripts import bench


def test_benchmark_command_imports_and_lists_its_subcommands():
    assert "index-quality" in CliRunner().invoke(bench.main, ["--help"]).stdout
