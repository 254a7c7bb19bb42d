"""What is compared: each scenario's contenders, and the targets that they are held to."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.measure import ENVIRONMENT, ROOT, Contender
from benchmarks.shapes import LARGER, MODEL, SMALLER, moe_tensor_count
from benchmarks.workspace import Workspace

OURS = [sys.executable, "-m", "fsdp_convert"]
RIVAL = [sys.executable, "-m", "benchmarks.rivals"]
TO_BF16 = ["--dtype", "bfloat16", "--verify", "tensors"]
TO_FP32 = ["--dtype", "float32", "--verify", "tensors"]
DEEPSPEED = ("deepspeed==0.20.4", "einops", "hjson", "msgpack", "py-cpuinfo")
LLM_COMPRESSOR = (
    *("llmcompressor==0.15.0", "compressed-tensors==0.20.1", "auto-round==0.16.1", "datasets==5.2.0", "dill"),
    *("loguru", "multiprocess", "nvidia-ml-py", "pandas", "py-cpuinfo", "pyarrow", "xxhash"),
)
SMALL_SHAPE = "pythia-70m"  # also for S3, since moto holds every object in memory


@dataclass(frozen=True)
class Target:
    """An upper limit on a contender's `seconds` or `peak_gb`, or on its ratio to another's."""

    key: str
    metric: str
    limit: float
    against: str | None = None


@dataclass(frozen=True)
class Scenario:
    title: str
    contenders: list[Contender]
    targets: list[Target]


TENFOLD = Target("large", "seconds", 12.0, "small")  # for ten times the tensors or chunks


def _ours(
    work: Workspace, key: str, label: str, flags: list[str], shape: str | None = None, ranks: int = 8
) -> Contender:
    source = work.input("checkpoint", shape, ranks)
    command = [*OURS, source, "--base", work.input("base", shape), "-o", work.output, *flags]
    return Contender(key, label, command, [source])


def _accelerate(work: Workspace, source: Path) -> Contender:
    command = [Path(sys.executable).with_name("accelerate"), "merge-weights", source / MODEL, work.output]
    return Contender("accelerate", "`accelerate merge-weights` (fp32 only)", command, [source], slow=True)


def cold(work: Workspace) -> Iterator[Scenario]:
    shape = LARGER[work.shape]
    source, base = work.input("checkpoint", shape), work.input("base", shape)
    ours = replace(_ours(work, "ours", "fsdp-convert to bf16, default verification", [], shape), reads=[source, base])
    afterwards = [sys.executable, "-m", "benchmarks.checking_afterwards", *ours.command[len(OURS) :]]
    bare = [*RIVAL, "bare", source / MODEL, work.output]
    yield Scenario(
        f"{shape}, fp32 shards from 8 ranks",
        [
            Contender("bare", "reading the shards while writing half as many bytes", bare, [source, base]),
            ours,
            replace(ours, key="afterwards", label="the same, checking after the writing", command=afterwards),
        ],
        [
            Target("ours", "seconds", 1.15, "bare"),
            Target("ours", "seconds", 0.9, "afterwards"),
            Target("ours", "peak_gb", 0.7),
        ],
    )


def convert(work: Workspace) -> Iterator[Scenario]:
    source, base, out = work.input("checkpoint"), work.input("base"), work.output
    shards = source / MODEL
    recipe = [*RIVAL, "by_hand", shards, base, out]
    yield Scenario(
        f"{work.shape}, fp32 shards from 8 ranks",
        [
            Contender("cp", "`cp -r`", ["cp", "-r", "--reflink=never", shards, out], [source]),
            _ours(work, "bf16", "fsdp-convert to bf16, `--verify tensors`", TO_BF16),
            _ours(work, "default", "fsdp-convert to bf16, default verification", ["--dtype", "bfloat16"]),
            _ours(work, "keep", "fsdp-convert `--dtype keep --verify tensors`", ["--dtype", "keep", *TO_BF16[2:]]),
            _accelerate(work, source),
            Contender("torch", "`dcp_to_torch_save` (fp32 only)", [*RIVAL, "torch_save", shards, out], [source], True),
            Contender("recipe", "by hand: load the base, `dcp.load`, `save_pretrained`", recipe, [source, base], True),
        ],
        [
            Target("default", "seconds", 0.85, "cp"),
            Target("default", "seconds", 0.5, "accelerate"),
            Target("default", "seconds", 1.25, "bf16"),
            Target("default", "peak_gb", 0.6),
            Target("bf16", "seconds", 0.7, "cp"),
            Target("bf16", "peak_gb", 0.7),
            Target("keep", "seconds", 1.4, "cp"),
        ],
    )


def engine(work: Workspace) -> Iterator[Scenario]:
    """Choosing the number of threads must gain a tenth on each fixed number, here or in `s3`."""
    default = _ours(work, "default", "as it is", [])
    others = _fixed(default)
    yield Scenario(
        f"{work.shape}, to bf16 with default verification",
        [default, *others],
        [Target("default", "seconds", 0.9, other.key) for other in others],
    )


def _fixed(tuned: Contender) -> list[Contender]:
    """The same run with one thread a core, and with the most threads that it would choose."""
    return [
        replace(
            tuned, key=f"threads-{count}", label=f"`--threads {count}`", command=[*tuned.command, "--threads", count]
        )
        for count in (str(len(os.sched_getaffinity(0))), "32")
    ]


def devices(work: Workspace) -> Iterator[Scenario]:
    """`auto` must be as fast as the faster device. This needs a GPU."""
    contenders = [_ours(work, name, f"`--device {name}`", ["--device", name]) for name in ("auto", "cpu", "cuda")]
    targets = [Target("auto", "seconds", 1.05, other) for other in ("cpu", "cuda")]
    yield Scenario(f"{work.shape}, to bf16 with default verification", contenders, targets)


def ranks(work: Workspace) -> Iterator[Scenario]:
    yield Scenario(
        f"{work.shape}, to bf16 with `--verify tensors`",
        [_ours(work, str(count), f"from {count} ranks", TO_BF16, ranks=count) for count in (8, 512)],
        [Target("512", "seconds", 2.0, "8")],
    )


def _moe(work: Workspace, layers: int, experts: int) -> tuple[str, str]:
    """The shape of a tiny MoE model, and its label."""
    experts //= work.shrink
    return f"moe-{layers}x{experts}", f"{moe_tensor_count(layers, experts):,} tensors ({layers} x {experts} experts)"


def tensors(work: Workspace) -> Iterator[Scenario]:
    shape, label = _moe(work, 48, 128)
    ours = _ours(work, "ours", "fsdp-convert, default verification", [], shape, ranks=2)
    yield Scenario(
        f"{label}, from 2 ranks",
        [ours, _accelerate(work, work.input("checkpoint", shape, 2))],
        [Target("ours", "seconds", 1.0, "accelerate")],
    )


def experts(work: Workspace) -> Iterator[Scenario]:
    sizes = {"large": _moe(work, 61, 256), "small": _moe(work, 6, 256)}
    contenders = [_ours(work, key, label, [], shape, ranks=2) for key, (shape, label) in sizes.items()]
    yield Scenario("tiny MoE models from 2 ranks, default verification", contenders, [TENFOLD])


def expert_merge(work: Workspace) -> Iterator[Scenario]:
    contenders = []
    for key, (shape, label) in {"large": _moe(work, 40, 128), "small": _moe(work, 4, 128)}.items():
        source, base = work.input("expert_lora", shape, 2), work.input("base", shape)
        command = [*OURS, source, "--base", base, "-o", work.output, "--merge", "--lora-alpha", "4"]
        contenders.append(Contender(key, label, command, [source, base]))
    yield Scenario("`--merge` of an r=2 adapter on every projection, default verification", contenders, [TENFOLD])


def chunks(work: Workspace) -> Iterator[Scenario]:
    count = 1024 // work.shrink

    def contender(key: str, label: str, layers: int, base_kind: str) -> Contender:
        shape = f"dense-{layers}x{count}"
        source, base = work.input("combined", shape, count), work.input(base_kind, shape)
        return Contender(key, label, [*OURS, source, "--base", base, "-o", work.output], [source])

    yield Scenario(
        f"weights and AdamW's moments in one DCP folder from {count:,} ranks, default verification",
        [
            contender("large", "80 layers", 80, "config"),
            contender("small", "8 layers", 8, "config"),
            contender("compared", "80 layers, compared with a base's weights", 80, "base"),
        ],
        [Target("large", "seconds", 15.0), Target("large", "peak_gb", 0.8), TENFOLD],
    )


def average(work: Workspace) -> Iterator[Scenario]:
    run = work.input("steps", made_from=[work.input("checkpoint")]).parent
    flags = ["--base", work.input("base"), "-o", work.output]
    first, *others = ([*OURS, step, *flags] for step in sorted(run.iterdir()))
    yield Scenario(
        f"four steps of {work.shape}, to bf16 with default verification",
        [
            Contender("average", "fsdp-convert `average`", [*OURS, "average", run, "--step", "all", *flags], [run]),
            Contender("each", "converting each in turn", first, [run], slow=True, then=others),
        ],
        [Target("average", "seconds", 1.0, "each"), Target("average", "peak_gb", 0.7)],
    )


def merge(work: Workspace) -> Iterator[Scenario]:
    source, base = work.input("lora"), work.input("base")
    ours = [*OURS, source, "--base", base, "-o", work.output, "--merge", "--lora-alpha", "32", "--verify", "tensors"]
    peft = [*RIVAL, "peft_merge", source.with_name("peft"), base, work.output]
    reads = [source.parent, base]
    yield Scenario(
        f"an r=16 adapter on every linear layer, into a bf16 {work.shape}",
        [
            Contender("ours", "fsdp-convert `--merge --verify tensors`", ours, reads),
            Contender(
                "nearest", "fsdp-convert, the same with `--rounding nearest`", [*ours, "--rounding", "nearest"], reads
            ),
            Contender("peft", "PEFT: load, `merge_and_unload`, `save_pretrained`", peft, reads, slow=True),
        ],
        [
            Target("ours", "seconds", 0.5, "peft"),
            Target("ours", "seconds", 1.1, "nearest"),
            Target("ours", "peak_gb", 1.0),
        ],
    )


def quantize(work: Workspace) -> Iterator[Scenario]:
    source = work.input("checkpoint")
    rival = [*RIVAL, "merge_then_quantize", source / MODEL, work.input("base"), work.output]
    label = "`accelerate merge-weights`, then llm-compressor's `model_free_ptq`"
    environment = {"PYTHONPATH": str(work.packages(*LLM_COMPRESSOR))}
    yield Scenario(
        f"{work.shape}, fp32 shards from 8 ranks, default verification",
        [
            _ours(work, "bf16", "fsdp-convert to bf16", []),
            _ours(work, "fp8", "fsdp-convert `--quantize fp8`", ["--quantize", "fp8"]),
            Contender("rival", label, rival, [source], slow=True, environment=environment),
        ],
        [Target("fp8", "seconds", 2.0, "bf16"), Target("fp8", "seconds", 0.33, "rival"), Target("fp8", "peak_gb", 0.7)],
    )


def adapter(work: Workspace) -> Iterator[Scenario]:
    source = work.input("lora")
    ours = [*OURS, source, "--base", work.input("base"), "-o", work.output, "--peft", "--lora-alpha", "32"]
    yield Scenario(
        f"an r=16 adapter on every linear layer of {work.shape}",
        [Contender("ours", "fsdp-convert `--peft`", ours, [source]), *_imports("peft")],
        [Target("ours", "seconds", 1.05, "imports"), Target("ours", "seconds", 1.3, "floor")],
    )


def small(work: Workspace) -> Iterator[Scenario]:
    yield Scenario(
        f"{SMALL_SHAPE}, fp32 shards from 8 ranks",
        [_ours(work, "ours", "fsdp-convert to bf16, default verification", [], SMALL_SHAPE), *_imports()],
        [Target("ours", "seconds", 1.05, "imports"), Target("ours", "seconds", 1.3, "floor")],
    )


def _imports(*libraries: str) -> list[Contender]:
    """Importing what a job needs: in a plain script, and with the command's own savings at start and exit."""
    names = ", ".join(["torch.distributed.checkpoint", *libraries])
    plain = f"import {names}; from transformers import AutoTokenizer, GPTNeoXForCausalLM"
    floor = f"import gc, os; gc.disable(); {plain}; os._exit(0)"
    return [
        Contender("imports", "importing the libraries", [sys.executable, "-c", plain]),
        Contender("floor", "the same, without garbage collection or teardown", [sys.executable, "-c", floor]),
    ]


def resume(work: Workspace) -> Iterator[Scenario]:
    shape = SMALLER[work.shape]
    source, base = work.input("training", shape), work.input("base", shape)
    ours = [*OURS, "prepare-resume", source, "--base", base, "--for", "trainer", "-o", work.output]
    yield Scenario(
        f"{shape} with AdamW's moments, fp32 shards from 8 ranks",
        [Contender("ours", "fsdp-convert `prepare-resume --for trainer`", ours, [source])],
        [Target("ours", "peak_gb", 1.0)],
    )


def _zero(work: Workspace, stage: int) -> Scenario:
    shape = "pythia-1.4b" if work.shape == "pythia-2.8b" else work.shape
    source, base = work.input(f"zero{stage}", shape), work.input("base", shape)
    ours = [*OURS, source, "--base", base, "-o", work.output]
    rival = [sys.executable, "-m", "deepspeed.utils.zero_to_fp32", source, work.output, "--safe_serialization"]
    environment = {"PYTHONPATH": str(work.packages(*DEEPSPEED)), "DS_ACCELERATOR": "cpu"}
    return Scenario(
        f"{shape}, ZeRO-{stage} from 8 ranks",
        [
            Contender("bf16", "fsdp-convert to bf16, default verification", ours, [source]),
            Contender("fp32", "fsdp-convert `--dtype float32 --verify tensors`", [*ours, *TO_FP32], [source]),
            Contender("rival", "`zero_to_fp32` (fp32 only)", rival, [source], slow=True, environment=environment),
        ],
        [Target(key, *limit, "rival") for key in ("bf16", "fp32") for limit in (("seconds", 0.5), ("peak_gb", 0.1))],
    )


def zero2(work: Workspace) -> Iterator[Scenario]:
    yield _zero(work, 2)


def zero3(work: Workspace) -> Iterator[Scenario]:
    yield _zero(work, 3)


def inspect(work: Workspace) -> Iterator[Scenario]:
    ordinary, huge = work.input("checkpoint"), work.input("hollow", "llama-70b", 1024)
    # No folder is warmed: only metadata is read, and the sparse files would take minutes.
    yield Scenario(
        "`fsdp-convert inspect`",
        [
            Contender("ordinary", f"{work.shape} on 8 ranks", [*OURS, "inspect", ordinary]),
            Contender("huge", "Llama 70B on 1,024 ranks (sparse shard files)", [*OURS, "inspect", huge]),
        ],
        [Target("ordinary", "seconds", 1.0), Target("huge", "seconds", 15.0), Target("huge", "peak_gb", 1.5)],
    )


def many_steps(work: Workspace) -> Iterator[Scenario]:
    run = work.input("long_run", "dense-1x8", 2).parent
    yield Scenario(
        "`fsdp-convert inspect` of a run of a one-layer model",
        [Contender("ours", "10,000 steps from 2 ranks", [*OURS, "inspect", run])],
        [Target("ours", "seconds", 30.0), Target("ours", "peak_gb", 0.6)],
    )


def s3(work: Workspace) -> Iterator[Scenario]:
    source, base = work.input("checkpoint", SMALL_SHAPE), work.input("base", SMALL_SHAPE)
    keys = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_SESSION_TOKEN": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    latencies = ["0", "30"]
    command = [*OURS, f"s3://bench/{source.name}", "--base", base, "-o", work.output, *TO_BF16]
    serve = [sys.executable, "-m", "benchmarks.s3_server", source, "bench", *latencies]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(serve, cwd=ROOT, env=ENVIRONMENT | keys, **pipes) as server:
        if not (urls := server.stdout.readline().split()):
            raise SystemExit("The S3 server did not start. It needs `moto[server]`; leave it out with --only.")
        contenders = []
        for latency, url in zip(latencies, urls):
            endpoints = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"], url)
            contenders.append(Contender(latency, f"{latency} ms a request", command, environment=keys | endpoints))
        title = f"{SMALL_SHAPE} from moto on loopback, to bf16 with `--verify tensors`"
        fixed = [replace(other, label=f"30 ms a request, {other.label}") for other in _fixed(contenders[-1])]
        targets = [Target("30", "seconds", 2.0, "0"), *(Target("30", "seconds", 0.9, other.key) for other in fixed)]
        yield Scenario(title, [*contenders, *fixed], targets)


_USUAL = (
    *(cold, convert, engine, ranks, tensors, experts, expert_merge, chunks),
    *(inspect, many_steps, merge, quantize, adapter, small, average, resume, zero2, zero3, s3),
)
SCENARIOS = {scenario.__name__: contextmanager(scenario) for scenario in (*_USUAL, devices)}
USUAL = [scenario.__name__ for scenario in _USUAL]
