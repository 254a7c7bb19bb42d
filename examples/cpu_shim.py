"""Let Trainer and accelerate use FSDP on CPU ranks. Training on GPUs needs none of this."""

from accelerate.state import AcceleratorState, DistributedType, PartialState

_stock_init = AcceleratorState.__init__


def _init_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
    _stock_init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None and self.distributed_type == DistributedType.MULTI_CPU:
        self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        self.fsdp_plugin = fsdp_plugin
        if self.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self.mixed_precision)


def allow_fsdp_on_cpu() -> None:
    """Patch accelerate for this process: torch's FSDP runs on gloo, but accelerate only picks it for accelerators."""
    AcceleratorState.__init__ = _init_with_fsdp
