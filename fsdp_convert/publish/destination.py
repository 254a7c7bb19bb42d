"""Where an output goes: `stage()` gives a place to write it, and `commit(record)` makes it appear whole."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.errors import OutputError
from fsdp_convert.options import OutputOptions
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.protection import check_replaceable, check_space, contents, protect_checkpoint, protect_inputs
from fsdp_convert.publish.provenance import why_out_of_date
from fsdp_convert.publish.record import Record
from fsdp_convert.publish.staging import Stage, recover, staged


class Destination:
    def __init__(self, output: str, options: OutputOptions) -> None:
        self.path, self.options = Path(output).expanduser(), options

    def __str__(self) -> str:
        return str(self.path)

    def is_up_to_date(self, sources: Sequence[Checkpoint]) -> bool:
        """Whether it holds these checkpoints, converted with these options. Raises if it holds something else."""
        if not contents(self.path):
            return False
        reason = why_out_of_date(self.path, sources[-1], self.options)
        if reason and not self.options.overwrite:
            raise OutputError(
                f"{self} exists, but --skip-existing does not keep it: {reason}. "
                "Add --overwrite to replace it, or choose another -o."
            )
        return reason is None

    def require_replaceable(self) -> None:
        check_replaceable(self.path, self.options.overwrite)

    def require_room(self, plan: Plan) -> None:
        protect_inputs(self.path, [("the base", plan.skeleton.base.folder.local)])
        check_space(self.path, plan.size)

    @contextmanager
    def stage(self) -> Iterator[Stage]:
        with staged(self.path) as stage:
            yield stage

    def commit(self, stage: Stage, record: Record) -> None:
        self.require_replaceable()  # again, since hours may have passed
        stage.publish(record)


def open_destination(output: str, sources: Sequence[Checkpoint], options: OutputOptions) -> Destination:
    """Refuse an output that would replace an input, and tidy up after a run that was killed there."""
    destination = Destination(output, options)
    for source in sources:
        protect_checkpoint(destination.path, source.place.local)
    named = (("the base", options.base), ("the tokenizer", options.tokenizer))
    protect_inputs(destination.path, [(what, Path(path).expanduser()) for what, path in named if path is not None])
    if not options.dry_run:
        recover(destination.path)
    return destination
