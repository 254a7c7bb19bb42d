"""What is compared: each scenario's contenders, and the targets that they are held to."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import ENVIRONMENT, ROOT, Contender
from benchmarks.shapes import SMALLER
from benchmarks.workspace import Workspace

OURS = [sys.executable, "-m", "fsdp_convert"]
RIVAL = [sys.executable, "-m", "benchmarks.rivals"]
TO_BF16 = ["--dtype", "bfloat16", "--verify", "tensors"]
S3_SHAPE = "pythia-70m"  # moto holds every object in memory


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


def _ours(
    work: Workspace, key: str, label: str, flags: list[str], shape: str | None = None, ranks: int = 8
) -> Contender:
    source = work.input("checkpoint", shape, ranks)
    command = [*OURS, source, "--base", work.input("base", shape), "-o", work.output, *flags]
    return Contender(key, label, command, [source])


def convert(work: Workspace) -> Iterator[Scenario]:
    source, base, out = work.input("checkpoint"), work.input("base"), work.output
    shards = source / "pytorch_model_fsdp_0"
    accelerate = [Path(sys.executable).with_name("accelerate"), "merge-weights", shards, out]
    recipe = [*RIVAL, "by_hand", shards, base, out]
    yield Scenario(
        f"{work.shape}, fp32 shards from 8 ranks",
        [
            Contender("cp", "`cp -r`", ["cp", "-r", "--reflink=never", shards, out], [source]),
            _ours(work, "bf16", "fsdp-convert to bf16, `--verify tensors`", TO_BF16),
            _ours(work, "default", "fsdp-convert to bf16, default verification", ["--dtype", "bfloat16"]),
            _ours(work, "keep", "fsdp-convert `--dtype keep --verify tensors`", ["--dtype", "keep", *TO_BF16[2:]]),
            Contender("accelerate", "`accelerate merge-weights` (fp32 only)", accelerate, [source], slow=True),
            Contender("torch", "`dcp_to_torch_save` (fp32 only)", [*RIVAL, "torch_save", shards, out], [source], True),
            Contender("recipe", "by hand: load the base, `dcp.load`, `save_pretrained`", recipe, [source, base], True),
        ],
        [
            Target("bf16", "seconds", 1.0, "cp"),
            Target("bf16", "seconds", 0.4, "accelerate"),
            Target("default", "seconds", 0.6, "accelerate"),
            Target("default", "seconds", 0.25, "recipe"),
            Target("keep", "seconds", 1.4, "cp"),
            Target("bf16", "peak_gb", 0.7),
        ],
    )


def memory(work: Workspace) -> Iterator[Scenario]:
    small = SMALLER[work.shape]
    yield Scenario(
        "two model sizes, to bf16 with `--verify tensors`",
        [_ours(work, "large", work.shape, TO_BF16), _ours(work, "small", small, TO_BF16, small)],
        [Target("large", "peak_gb", 0.7), Target("large", "peak_gb", 1.15, "small")],
    )


def ranks(work: Workspace) -> Iterator[Scenario]:
    yield Scenario(
        f"{work.shape}, to bf16 with `--verify tensors`",
        [_ours(work, str(count), f"from {count} ranks", TO_BF16, ranks=count) for count in (8, 512)],
        [Target("512", "seconds", 2.0, "8")],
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
            Contender("peft", "PEFT: load, `merge_and_unload`, `save_pretrained`", peft, reads, slow=True),
        ],
        [Target("ours", "seconds", 0.5, "peft"), Target("ours", "peak_gb", 1.0)],
    )


def adapter(work: Workspace) -> Iterator[Scenario]:
    source = work.input("lora")
    ours = [*OURS, source, "--base", work.input("base"), "-o", work.output, "--peft", "--lora-alpha", "32"]
    yield Scenario(
        f"an r=16 adapter on every linear layer of {work.shape}",
        [
            Contender("ours", "fsdp-convert `--peft`", ours, [source]),
            Contender("import", '`python -c "import peft"`', [sys.executable, "-c", "import peft"]),
        ],
        [Target("ours", "seconds", 1.3, "import")],
    )


def resume(work: Workspace) -> Iterator[Scenario]:
    shape = SMALLER[work.shape]
    source, base = work.input("training", shape), work.input("base", shape)
    ours = [*OURS, "prepare-resume", source, "--base", base, "--for", "trainer", "-o", work.output]
    yield Scenario(
        f"{shape} with AdamW's moments, fp32 shards from 8 ranks",
        [Contender("ours", "fsdp-convert `prepare-resume --for trainer`", ours, [source])],
        [Target("ours", "peak_gb", 1.0)],
    )


def inspect(work: Workspace) -> Iterator[Scenario]:
    ordinary, huge = work.input("checkpoint"), work.input("hollow", "llama-70b", 1024)
    # No folder is warmed: only metadata is read, and the sparse files would take minutes.
    yield Scenario(
        "`fsdp-convert inspect`",
        [
            Contender("ordinary", f"{work.shape} on 8 ranks", [*OURS, "inspect", ordinary]),
            Contender("huge", "Llama 70B on 1,024 ranks (sparse shard files)", [*OURS, "inspect", huge]),
        ],
        [Target("ordinary", "seconds", 4.0), Target("huge", "seconds", 15.0), Target("huge", "peak_gb", 1.5)],
    )


def s3(work: Workspace) -> Iterator[Scenario]:
    source, base = work.input("checkpoint", S3_SHAPE), work.input("base", S3_SHAPE)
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
        title = f"{S3_SHAPE} from moto on loopback, to bf16 with `--verify tensors`"
        yield Scenario(title, contenders, [Target("30", "seconds", 2.0, "0")])


SCENARIOS = {
    scenario.__name__: contextmanager(scenario)
    for scenario in (convert, memory, ranks, merge, adapter, resume, inspect, s3)
}
