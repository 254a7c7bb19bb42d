"""Every case by name, and lists of names for `pytest.mark.parametrize`."""

from tests.training.recipes import accelerator, dcp, trainer, verl, wrappers
from tests.training.stored import STORED

RECIPES = {recipe.name: recipe for module in (trainer, accelerator, dcp, wrappers, verl) for recipe in module.RECIPES}
CASES = RECIPES | STORED


def _names(kind: str) -> list[str]:
    return [name for name, source in CASES.items() if source.kind == kind]


MODEL_CASES = _names("model")
ADAPTER_CASES = _names("adapter")
RAW_CASES = _names("raw")
BROKEN_CASES = _names("broken")
