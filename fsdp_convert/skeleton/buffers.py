"""Whether a stored buffer holds what the model computes for itself: rotary tables, masks and position ids."""

from collections.abc import Callable

import torch

from fsdp_convert.checkpoint.training_state import COMPUTED_BUFFER
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.dtypes import HALVES
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.views import reshape

_ROWS = 256  # of a mask or a table, compared at once
_MASKED = -9000  # the least extreme score that models mask with is -10,000, which bfloat16 rounds up a little

RowTest = Callable[[torch.Tensor, torch.Tensor], bool]  # takes some rows, and their positions as a column


def is_computed(name: str, stored: Lazy, buffers: dict[str, torch.Tensor]) -> bool | None:
    """`buffers` are the built model's. None if nothing shows what the values should be."""
    match = COMPUTED_BUFFER.fullmatch(name)
    kind = match["kind"] if match else name
    # A buffer may have moved since, as each layer's rotary frequencies did to the top of the model.
    own = [buffers[name]] if name in buffers else [value for key, value in buffers.items() if key.endswith(kind)]
    if same_shape := [value for value in own if value.shape == stored.shape]:
        values = stored.read()
        return any(_is_close(values, value) for value in same_shape)
    if kind in ("freqs_cis", "cos_cached", "sin_cached"):
        tables = [value for key, value in buffers.items() if key.endswith("inv_freq")]
        return any(_is_rotary_table(kind, stored, frequencies) for frequencies in tables) if tables else None
    if kind == "causal_mask" or kind.endswith(".bias"):
        is_square = len(stored.shape) > 1 and stored.numel == stored.shape[-1] ** 2
        return is_square and _all_rows(stored, stored.shape[-1], _is_causal)
    if kind == "masked_bias":
        return stored.numel == 1 and float(stored.read()) < _MASKED
    if kind == "position_ids":
        return bool((stored.read().flatten() == torch.arange(stored.numel)).all())
    if kind == "token_type_ids":
        return not stored.read().any()
    if kind == "_float_tensor" or kind.endswith(".version"):  # fairseq's markers, whose values are never used
        return stored.numel == 1
    return False if own and kind == "inv_freq" else None


def _precision(values: torch.Tensor) -> float:
    """The relative error that rounding explains. A buffer may have passed through 16 bits, whatever its dtype now."""
    errors = [0.6 * torch.finfo(half).eps for half in HALVES if torch.equal(values.to(half).to(values.dtype), values)]
    return max(errors, default=1e-5)  # a GPU's powers and sines differ from a CPU's in the last bits


def _is_close(stored: torch.Tensor, computed: torch.Tensor) -> bool:
    if stored.is_complex() and computed.is_complex():
        stored, computed = torch.view_as_real(stored), torch.view_as_real(computed)
    if not (stored.is_floating_point() and computed.is_floating_point()):
        return bool((stored == computed).all())
    if stored.dtype in HALVES and torch.equal(stored, computed.to(stored.dtype)):  # float16 makes -1e9 infinite
        return True
    # The absolute term is the spacing of float16's smallest numbers.
    return torch.allclose(stored.double(), computed.double(), rtol=_precision(stored), atol=2**-24)


def _all_rows(stored: Lazy, width: int, test: RowTest) -> bool:
    """These tensors grow with the context length, so they are never held whole."""
    count = stored.numel // width
    matrix = reshape(stored, (count, width))
    for start in range(0, count, _ROWS):
        rows = matrix.read(Box((start, 0), (min(_ROWS, count - start), width)))
        if not test(rows, torch.arange(start, start + len(rows))[:, None]):
            return False
    return True


def _is_causal(rows: torch.Tensor, positions: torch.Tensor) -> bool:
    """A mask has ones where a token may attend, or ones where it may not, or is added to the scores."""
    visible, rows = torch.arange(rows.shape[1]) <= positions, rows.float()
    forms = (rows == visible, rows == ~visible, torch.where(visible, rows == 0, rows < _MASKED))
    return any(form.all() for form in forms)


def _is_rotary_table(kind: str, stored: Lazy, frequencies: torch.Tensor) -> bool:
    """Whether each row holds the cosines, the sines or both of its position times the frequencies."""
    width = len(frequencies) * (1 if stored.dtype.is_complex else 2)

    def test(rows: torch.Tensor, positions: torch.Tensor) -> bool:
        angles = positions * frequencies.double()
        if kind == "freqs_cis":
            expected, angles = torch.stack([angles.cos(), angles.sin()], -1).flatten(1), angles.repeat_interleave(2, 1)
        else:
            angles = angles.repeat(1, 2)
            expected = angles.cos() if kind == "cos_cached" else angles.sin()
        rows = torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows
        # An angle that was computed in float32 is off in proportion to its size.
        tolerance = _precision(rows) + 1e-6 * angles
        return rows.shape == expected.shape and bool(((rows - expected).abs() <= tolerance).all())

    return stored.numel % width == 0 and _all_rows(stored, width, test)
