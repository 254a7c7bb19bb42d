"""Correcting the sizes that a checkpoint's tensors prove: the vocabulary's, and the number of labels."""

from fsdp_convert.libraries.architecture import Architecture, Own
from fsdp_convert.libraries.transformers.config import with_labels, with_text_field
from fsdp_convert.reports import Notes
from fsdp_convert.tensors.boxes import Shape


def _changed_rows(architecture: Architecture, shapes: dict[str, Shape]) -> dict[str, tuple[int, int]]:
    """The matrices that differ from the base's in their rows alone, with the rows before and after."""
    expected = architecture.shapes
    return {
        name: (expected[name][0], shape[0])
        for name, shape in shapes.items()
        if len(shape) == len(expected.get(name, ())) == 2 and shape[1] == expected[name][1] and shape != expected[name]
    }


def with_vocabulary(architecture: Own, shapes: dict[str, Shape], notes: Notes) -> Own:
    old, changed = architecture.vocabulary, _changed_rows(architecture, shapes)
    names = {*filter(None, architecture.embeddings), "lm_head.weight"}  # a CTC model declares no embeddings
    names.update(*(group for group in architecture.ties if names & set(group)))
    growths = [after - before for name, (before, after) in sorted(changed.items()) if name in names]
    if not old or not growths:
        return architecture
    new = old + growths[0]
    result = with_text_field(architecture, "vocab_size", new)
    if result.config.get("decoder_vocab_size") == old:
        result = with_text_field(result, "decoder_vocab_size", new)
    change = "larger" if new > old else "smaller"
    notes.add("correction", "vocab-size", f"vocab_size {old} -> {new} (the checkpoint's embeddings are {change})")
    return result


def with_label_count(architecture: Own, shapes: dict[str, Shape], notes: Notes) -> Own:
    for name, (before, after) in _changed_rows(architecture, shapes).items():
        if before == getattr(architecture.settings, "num_labels", None):
            result = with_labels(architecture, after)
            if result.shapes[name][0] == after:
                notes.add(
                    "correction", "label-count", f"{after} labels (the rows of {name}); their names are not stored"
                )
                return result
    return architecture
