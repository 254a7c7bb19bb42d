"""The verification levels. Each includes the one before."""

from dataclasses import dataclass, field, replace

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.layouts import read_files
from fsdp_convert.engine.devices import choose_device
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.libraries.transformers.probe import Probe, make_probe
from fsdp_convert.libraries.transformers.ties import alias_groups, with_aliases
from fsdp_convert.ranks.group import Group
from fsdp_convert.reports import Check, Notes
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.verification.compare import compare
from fsdp_convert.verification.configs import check_configs
from fsdp_convert.verification.forward import check_forward, continue_prompt
from fsdp_convert.verification.logits import check_logits
from fsdp_convert.verification.output import Output, read_output, read_tensors
from fsdp_convert.verification.second_reading import check_second_reading
from fsdp_convert.verification.tensors import check_names


@dataclass
class Verification:
    checkpoint: Checkpoint
    trained: Skeleton  # as the checkpoint holds it
    expected: Skeleton  # as the output must hold it: the same, or with the adapter merged
    group: Group
    device: str
    notes: Notes
    is_rounded: bool = False  # this and the next are found by the `full` level
    absent_extras: list[str] = field(default_factory=list)

    def run(self, folder: Place, level: str, prompt: str | None = None) -> list[Check]:
        output = read_output(folder, self.expected)
        checks = self._check_fully(output) if level == "full" else [check_names(output, self.expected)]
        if level == "tensors":
            return checks
        if reason := self._cannot_run(self.expected):
            return [*checks, Check("forward", "not run", reason)]
        self.expected.base.fetch(output.assembly.tensors())
        device, probe = choose_device(self.device, self.group), self._probe(folder)
        checks += check_forward(output.assembly, probe, device, self.checkpoint.records.last_loss(), self.notes)
        if level == "full" and (reason := self._cannot_run(self.trained)):
            checks.append(Check("logits", "not run", reason))
        elif level == "full":
            assemblies = (output.assembly, self._unrounded(output), self.trained.assembly)
            checks.append(check_logits(*assemblies, probe, self.device, self.group))
        if prompt:
            has_own = folder.local and (folder / "tokenizer_config.json").is_file()
            source = str(folder.local) if has_own else self.expected.blueprint.origin
            checks.append(continue_prompt(output.assembly, prompt, source, device))
        return checks

    def _unrounded(self, output: Output) -> Assembly | None:
        exact = self.expected.assembly
        unrounded = replace(output.assembly, weights=exact.weights, adapter_tensors=exact.adapter_tensors)
        return unrounded if self.is_rounded else None

    def _cannot_run(self, skeleton: Skeleton) -> str | None:
        try:
            skeleton.require_frozen_weights("a forward pass")
        except ModelError as error:
            return str(error)
        changes_base = skeleton.adapter is not None and skeleton.adapter.needs_initialiser
        return "the adapter's initialiser must first change the base, in memory" if changes_base else None

    def _probe(self, folder: Place) -> Probe:
        base = self.expected.base
        if base.hub and not (folder / "tokenizer.json").is_file() and (base.folder / "tokenizer.json").is_file():
            base.hub.download(["tokenizer.json"])
        files = [(place / "tokenizer.json").local for place in (folder, base.folder)]
        return make_probe(self.expected.model, [file.parent for file in files if file])

    def _check_fully(self, output: Output) -> list[Check]:
        compared = self._compare(output)  # first, since it names faults most exactly, and leaves none to sample
        names = check_names(replace(output, converted=[]), self.expected)
        check_configs(output.assembly, self.expected.assembly, self.notes)
        return [names, *compared]

    def _compare(self, output: Output) -> list[Check]:
        expected, own = self.expected, set(self.checkpoint.tensors.values())
        if expected.adapter:
            comparison = compare(output.assembly.adapter_tensors, expected.adapter.tensors)
        else:
            base = with_aliases(expected.from_base.tensors, alias_groups(expected.model))
            expected.base.fetch(base.values())
            unmerged = self.trained.weights if self.trained.adapter else None
            comparison = compare(output.assembly.weights, expected.weights, base, unmerged)
        self.is_rounded = comparison.rounded_to is not None
        checks = [comparison.require_equal(str(output.folder), str(self.checkpoint.place))]
        self._compare_others(output.folder, own)
        used = (node for tensor in self.trained.assembly.tensors() for node in tensor.nodes() if node in own)
        checks.append(check_second_reading(used))
        return checks if expected.adapter else [*checks, comparison.report_update(self.notes)]

    def _compare_others(self, folder: Place, own: set[Lazy]) -> None:
        """Trained tensors that the class does not load. Other tools leave them out, which is a loss but no fault."""
        files = [folder / "extra" / name for name in (folder / "extra").files() if name.endswith(".safetensors")]
        written, wanted = dict(read_files(files).tensors) if files else {}, dict(self.expected.extras)
        if carried := {name: tensor for name, tensor in self.expected.carried.items() if tensor in own}:
            written, wanted = read_tensors(folder) | written, carried | wanted
        held = {name: tensor for name, tensor in wanted.items() if name in written}
        compare(written, held).require_equal(str(folder), str(self.checkpoint.place))
        self.absent_extras = [name for name in wanted if name not in held]


def verify_raw(folder: Place, expected: dict[str, Lazy], checkpoint: Checkpoint) -> tuple[list[Check], bool]:
    """`full` for an output that has no model to run, and whether its values are rounded."""
    comparison = compare(read_tensors(folder), expected)
    checks = [comparison.require_equal(str(folder), str(checkpoint.place)), check_second_reading(expected.values())]
    return checks, comparison.rounded_to is not None
