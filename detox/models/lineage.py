"""Where a model's folder came from: the run that made it, and the base that it was trained from."""

from pathlib import Path

from peft import PeftConfig

from detox.models.hub import explaining_load_errors
from detox.models.settings import ADAPTER_CONFIG_FILE, RECIPE_FILE
from detox.runtime.job_folder import ADAPTER, CANDIDATE, MODEL, REJECTED
from detox.runtime.yaml_files import read_yaml_file


def base_of(name: str) -> str | None:
    """Return the model that a run, its export, one of its stages or an adapter was trained from, or else None."""
    folder = Path(name).expanduser()
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        with explaining_load_errors(name):
            return PeftConfig.from_pretrained(str(folder)).base_model_name_or_path
    run = run_of(name)
    if run is None:
        return None
    recipe = read_yaml_file(run / RECIPE_FILE, "recipe", "Restore it.")
    return recipe.get("model", {}).get("name")


def run_of(name: str) -> Path | None:
    """Return the run's folder if `name` is that, its export, its adapter or one of its stages, and None if not."""
    path = Path(name).expanduser().resolve()
    if path.parent.name in (CANDIDATE, REJECTED) and _has_recipe(path.parent.parent):
        path = path.parent
    if not name or not path.is_dir():
        return None
    if path.name in (MODEL, ADAPTER, CANDIDATE, REJECTED) and not _has_recipe(path):
        run = path.parent
    elif path.parent.name == "stages":
        run = path.parent.parent
    else:
        run = path
    return run if _has_recipe(run) else None


def _has_recipe(folder: Path) -> bool:
    return (folder / RECIPE_FILE).is_file()
