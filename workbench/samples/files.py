"""Where the bundled files are."""

from pathlib import Path

from workbench.errors import unknown_name


def data_dir() -> Path:
    """The bundled data: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "data"
    return installed if installed.is_dir() else package.parent / "data"


def photo(name: str) -> Path:
    """A bundled picture, by its name with or without the extension: "chelsea", "rocket.jpg"."""
    files = [file for file in (data_dir() / "photos").iterdir() if file.suffix in (".png", ".jpg")]
    for file in files:
        if name in (file.name, file.stem):
            return file
    raise unknown_name("sample photo", name, (file.stem for file in files))


def shapes_model() -> Path:
    """The folder of a tiny Qwen2-VL that knows the scenes of `workbench.samples.scenes`, and nothing else."""
    return data_dir() / "shapes" / "model"
