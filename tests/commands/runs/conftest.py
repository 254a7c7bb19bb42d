"""A small run whose steps are known exactly."""

import json
from pathlib import Path

import pytest

from tests.training import models
from tests.training.synthetic import write_trainer_checkpoint


class SmallRun:
    """`base/` and `run/` in one folder. Each step holds the same model with other random weights."""

    def __init__(self, folder: Path):
        self.base, self.path, self.states = folder / "base", folder / "run", {}
        models.llama().save_pretrained(self.base)

    def save(self, step, model=None, world_size=3, **trainer_state) -> Path:
        model = model or models.llama()
        noise = models.randomized(type(model)(model.config), seed=step).state_dict()
        self.states[step] = {name: value + 0.05 * noise[name] for name, value in model.state_dict().items()}
        folder = write_trainer_checkpoint(self.states[step], self.path / f"checkpoint-{step}", world_size)
        state = {"global_step": step, "log_history": [{"loss": 100 / step}], **trainer_state}
        (folder / "trainer_state.json").write_text(json.dumps(state))
        return folder


@pytest.fixture
def run(tmp_path):
    return SmallRun(tmp_path)
