"""Where the presets lie."""

from pathlib import Path


def presets() -> dict[str, Path]:
    """The presets by name. They lie inside the package when installed, and beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
