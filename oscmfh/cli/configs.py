"""oscmfh configs"""

import click

from oscmfh.experiment.config.bundled import list_bundled_configs
from oscmfh.utils.errors import make_unknown_name_error


@click.command("configs")
@click.argument("name", required=False)
def command(name: str | None) -> None:
    """List the bundled configs, or print one as a starting point."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in list_bundled_configs().items()}
    if name is None:
        name_length = max(map(len, texts))
        for config_name, text in texts.items():
            click.echo(f"{config_name:<{name_length}}  {text.splitlines()[0].removeprefix('title: ')}")
    elif name.lower() in texts:
        click.echo(texts[name.lower()], nl=False)
    else:
        raise make_unknown_name_error("config", name, texts)
