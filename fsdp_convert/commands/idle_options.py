"""Saying which of the given options cannot apply to this checkpoint."""

from collections.abc import Iterator
from dataclasses import fields
from typing import TYPE_CHECKING

from fsdp_convert.options import ABOUT_AN_ADAPTER, ABOUT_THE_MODEL, SourceOptions
from fsdp_convert.reports import Notes

if TYPE_CHECKING:  # `verify` without --against imports no torch
    from fsdp_convert.skeleton.skeleton import Skeleton


def given_flags(options: SourceOptions, names: tuple[str, ...]) -> str:
    """The flags of those options that are not at their defaults, as a list for a message."""
    given = (
        item.name for item in fields(options) if item.name in names and getattr(options, item.name) != item.default
    )
    return ", ".join(f"--{name.replace('_', '-')}" for name in given)


def note_idle(options: SourceOptions, names: tuple[str, ...], reason: str, notes: Notes) -> None:
    """A note and no warning, since the result is right without them."""
    if flags := given_flags(options, names):
        notes.add("note", "option-ignored", f"{flags}: no effect, since {reason}")


def idle_notes(skeleton: "Skeleton", options: SourceOptions) -> Notes:
    """What there is to say about the options that cannot apply to this model."""
    notes = Notes()
    is_full_model = not skeleton.is_raw and not skeleton.trained.adapter
    if is_full_model and (flags := given_flags(options, ABOUT_AN_ADAPTER)):  # the adapter may have been lost
        notes.add(
            "warning",
            "no-adapter",
            f"the checkpoint holds no adapter, so the options about one have no effect: {flags}",
        )
    for names, reason in _idle(skeleton, options):
        note_idle(options, names, reason, notes)
    return notes


def report_idle_options(skeleton: "Skeleton", options: SourceOptions) -> None:
    skeleton.notes.extend(idle_notes(skeleton, options))


def _idle(skeleton: "Skeleton", options: SourceOptions) -> Iterator[tuple[tuple[str, ...], str]]:
    if not getattr(options, "push_to_hub", None):
        yield ("private",), "nothing is pushed"
    if skeleton.is_raw:
        yield (*ABOUT_THE_MODEL, *ABOUT_AN_ADAPTER, "tokenizer"), "--raw builds no model"
        return
    if not skeleton.base.hub:
        yield ("base_revision",), "the base is not on the Hub"
    if not skeleton.architecture.reads_text:
        yield ("tokenizer",), f"{skeleton.architecture.class_name} takes no tokenizer"
    if skeleton.adapter:
        yield ("max_shard_size",), "an adapter is one file"
    if skeleton.trained.adapter:
        yield ("frozen_from_base",), "an adapter's frozen weights come from the base anyway"
