"""One class's trial: train it, write its shards, convert them, and compare with the live model."""

import dataclasses
from pathlib import Path
from typing import Literal

import torch

import fsdp_convert
from tests.sweep.tiny import logits_of, tiny_model
from tests.training.assertions import assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_trainer_checkpoint


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["same", "differs", "not built"]
    detail: str = ""
    logits_compared: bool = False
    checks_not_run: dict[str, str] = dataclasses.field(default_factory=dict)


def brief(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _train(model: torch.nn.Module) -> None:
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            spread = float(parameter.std(correction=0))  # a weight that moved further would look trained from scratch
            parameter.add_(min(0.02, spread or 0.02) * torch.randn_like(parameter))


def run_trial(name: str, folder: Path) -> Outcome:
    base, truth, output = folder / "base", folder / "truth", folder / "output"
    try:
        tiny = tiny_model(name)
        tiny.save_pretrained(folder / "scratch")
        live = type(tiny).from_pretrained(folder / "scratch")  # Only loading makes every tie that a config asks for.
        live.save_pretrained(base)
        _train(live)
        live.save_pretrained(truth)
    except Exception as error:
        return Outcome(name, "not built", brief(error))
    checkpoint = write_trainer_checkpoint(live.state_dict(), folder / "checkpoint", world_size=2)
    expected = logits_of(live)
    try:
        # The forward check refuses NaN, which a shrunk model that does not run may well give.
        level = "tensors" if expected is None else "forward"
        report = fsdp_convert.convert(checkpoint, base=base, output=output, dtype="keep", verify=level, device="cpu")
        assert report.model_class == name, f"taken for {report.model_class}"
        assert not report.notes[1:] and all(note.kind == "note" for note in report.notes), report.notes
        assert_same_tensors(tensors_on_disk(output), tensors_on_disk(truth))
        loaded = type(live).from_pretrained(output)
        assert_same_tensors(loaded.state_dict(), live.state_dict())
        if expected is not None:
            torch.testing.assert_close(logits_of(loaded), expected, rtol=1e-4, atol=1e-4)
    except Exception as error:
        return Outcome(name, "differs", brief(error))
    skipped = {check.name: check.detail for check in report.checks if check.status == "not run"}
    return Outcome(name, "same", logits_compared=expected is not None, checks_not_run=skipped)
