"""Correcting the sizes that a checkpoint's tensors prove: the vocabulary's, and the number of labels."""

from collections.abc import Iterator
from contextlib import suppress

from fsdp_convert.checkpoint.adapters import plain_name
from fsdp_convert.libraries.transformers.config import with_labels, with_text_field
from fsdp_convert.libraries.transformers.conversions import Renamer, shapes_of
from fsdp_convert.libraries.transformers.ties import embedding_names
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.fit import Fit


def _adapted_shapes(fit: Fit) -> Iterator[tuple[str, tuple[int, ...]]]:
    """An adapter's two factors give the shape of the weight beneath them."""
    for modules in fit.sorted.lora.values():
        rename = Renamer(fit.model)
        for module, parts in modules.items():
            with suppress(KeyError, IndexError):
                if "lora_embedding_A" in parts:
                    shape = (parts["lora_embedding_A"].shape[1], parts["lora_embedding_B"].shape[0])
                else:
                    shape = (parts["lora_B.weight"].shape[0], parts["lora_A.weight"].shape[1])
                yield rename(f"{plain_name(module)}.weight")[0], shape


def _changed_rows(fit: Fit) -> dict[str, tuple[int, int]]:
    """The matrices that differ from the base's in their rows alone, with the rows before and after."""
    expected = shapes_of(fit.model)
    proven = {name: tensor.shape for name, tensor in fit.placed.tensors.items()} | dict(_adapted_shapes(fit))
    return {
        name: (expected[name][0], shape[0])
        for name, shape in proven.items()
        if len(shape) == len(expected.get(name, ())) == 2 and shape[1] == expected[name][1] and shape != expected[name]
    }


def _with_vocabulary(fit: Fit, notes: Notes) -> Fit:
    old = getattr(fit.model.config.get_text_config(), "vocab_size", None)
    names = {*filter(None, embedding_names(fit.model)), "lm_head.weight"}  # a CTC model declares no embeddings
    names.update(*(group for group in fit.groups if names & set(group)))
    growths = [after - before for name, (before, after) in sorted(_changed_rows(fit).items()) if name in names]
    if not old or not growths:
        return fit
    new = old + growths[0]
    blueprint = with_text_field(fit.blueprint, "vocab_size", new)
    if blueprint.config.get("decoder_vocab_size") == old:
        blueprint = with_text_field(blueprint, "decoder_vocab_size", new)
    change = "larger" if new > old else "smaller"
    notes.add("correction", f"vocab_size {old} -> {new} (the checkpoint's embeddings are {change})")
    return fit.rebuilt(blueprint)


def _with_labels(fit: Fit, notes: Notes) -> Fit:
    for name, (before, after) in _changed_rows(fit).items():
        if before == getattr(fit.model.config, "num_labels", None):
            blueprint = with_labels(fit.blueprint, after)
            if shapes_of(blueprint.shared())[name][0] == after:
                notes.add("correction", f"{after} labels (the rows of {name}); their names are not stored")
                return fit.rebuilt(blueprint)
    return fit


def correct_sizes(fit: Fit, notes: Notes) -> Fit:
    return _with_labels(_with_vocabulary(fit, notes), notes)
