"""Imports run one way, and the model libraries stay in their stage."""

import ast
from pathlib import Path

import pytest

import fsdp_convert

PACKAGE = Path(fsdp_convert.__file__).parent
STAGES = ["tensors", "checkpoint", "skeleton", "plan", "engine", "verification", "publish"]
FOUNDATION = {"errors", "findings", "options", "version", "wording"}


def imported(stage):
    for file in (PACKAGE / stage).glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield node.module
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_imports_only_from_those_before_it(stage):
    used = {name.split(".")[1] for name in imported(stage) if name.startswith("fsdp_convert.")}
    assert used <= FOUNDATION | set(STAGES[: STAGES.index(stage) + 1])


@pytest.mark.parametrize("stage", sorted(set(STAGES) - {"skeleton", "verification"}))
def test_only_the_skeleton_and_its_checks_import_the_model_libraries(stage):
    assert not {name.split(".")[0] for name in imported(stage)} & {"transformers", "peft", "accelerate"}
