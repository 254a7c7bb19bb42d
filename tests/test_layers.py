"""Imports run one way, and only `libraries/` and the callback import a model library."""

import ast
from pathlib import Path

import pytest

import fsdp_convert

PACKAGE = Path(fsdp_convert.__file__).parent
# From the lowest to the highest. Each may import from itself and from those before it.
LAYERS = [
    *("version", "deferred", "thresholds", "errors", "messages", "reports", "options"),
    *("storage", "tensors", "formats", "checkpoint", "distributed", "libraries", "skeleton", "plan", "engine"),
    *("checks", "resume", "publish", "run", "pipeline", "commands", "callback", "api", "cli", "__init__", "__main__"),
]
MODEL_LIBRARIES = {"transformers", "peft", "accelerate", "diffusers", "sentence_transformers"}


def imports(file):
    """The dotted names that a file imports, in functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def files_of(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert files, f"there is no {layer}"
    return files


def test_every_file_is_in_a_layer():
    assert {file for layer in LAYERS for file in files_of(layer)} == set(PACKAGE.rglob("*.py"))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_before_it(layer):
    allowed = tuple(f"fsdp_convert.{name}." for name in LAYERS[: LAYERS.index(layer) + 1])
    own = [(file, name) for file in files_of(layer) for name in imports(file) if name.startswith("fsdp_convert.")]
    assert [f"{file.name}: {name}" for file, name in own if not f"{name}.".startswith(allowed)] == []


def test_only_the_libraries_and_the_callback_import_a_model_library():
    def imports_one(layer):
        return any(name.partition(".")[0] in MODEL_LIBRARIES for file in files_of(layer) for name in imports(file))

    assert set(filter(imports_one, LAYERS)) == {"libraries", "callback"}
