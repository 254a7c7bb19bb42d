"""Compare a result with the model that was live when the checkpoint was saved."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.training.case import Case, Tensors


def codes(report, kind: str | None = None) -> set[str]:
    return {note.code for note in report.notes if kind in (None, note.kind)}


def note_text(report, code: str, kind: str | None = None) -> str:
    """For checking that a note names a file, a tensor or an option. Empty if there is no such note."""
    return "\n".join(note.text for note in report.notes if note.code == code and kind in (None, note.kind))


def tensors_on_disk(folder: Path) -> Tensors:
    """The weights of a model or adapter folder, under their names on disk."""
    files = [*folder.glob("model*.safetensors"), *folder.glob("adapter_model*.safetensors")]
    assert files, f"{folder} holds no weights"
    return {name: tensor for file in sorted(files) for name, tensor in load_file(file).items()}


def assert_same_tensors(
    found: Mapping[str, torch.Tensor],
    expected: Mapping[str, torch.Tensor],
    *,
    tolerance: float = 0.0,
    allow_extra: bool = False,
) -> None:
    """The same names, shapes, dtypes and values."""
    missing, extra = sorted(expected.keys() - found.keys()), sorted(found.keys() - expected.keys())
    assert not missing, f"missing: {missing}"
    assert allow_extra or not extra, f"unexpected: {extra}"
    for name, tensor in expected.items():
        torch.testing.assert_close(
            found[name], tensor, rtol=tolerance, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )


def assert_same_logits(case: Case, model: torch.nn.Module, *, tolerance: float = 1e-4) -> None:
    inputs, expected = case.probe()
    device = next(model.parameters()).device
    with torch.no_grad():
        logits = model.eval()(**{name: value.to(device) for name, value in inputs.items()}).logits
    torch.testing.assert_close(logits.float().cpu(), expected.float(), rtol=tolerance, atol=tolerance)


def assert_same_model(case: Case, folder: Path, *, tolerance: float = 0.0) -> None:
    """`from_pretrained` finds every weight in the folder, with the live values and logits. A merge needs 1e-5."""
    model, report = case.load(folder, output_loading_info=True)
    assert not report["missing_keys"], f"missing on load: {sorted(report['missing_keys'])}"
    assert not report["unexpected_keys"], f"unexpected on load: {sorted(report['unexpected_keys'])}"
    assert_same_tensors(model.state_dict(), case.load(case.truth / "model").state_dict(), tolerance=tolerance)
    assert_same_logits(case, model, tolerance=max(1e-4, tolerance))


def assert_same_adapter(case: Case, folder: Path) -> None:
    """PEFT loads the folder with no key missing or left over, and gets the live LoRA weights and logits."""
    expected = {name: tensor for name, tensor in case.adapter_state().items() if "lora_" in name}
    assert_same_tensors({name: t for name, t in tensors_on_disk(folder).items() if "lora_" in name}, expected)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected) adapter keys")
        model = case.load_adapter(folder)
    assert_same_logits(case, model)
