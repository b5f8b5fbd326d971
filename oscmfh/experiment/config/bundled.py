"""The configs that are bundled with the package."""

from pathlib import Path


def list_bundled_configs() -> dict[str, Path]:
    """Return the config paths by name. They are inside the package in a wheel, or else beside it."""
    package = Path(__file__).parents[2]
    directory = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"), key=lambda path: path.stem)}
