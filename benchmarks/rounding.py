"""What a merge into bfloat16 keeps of a real fine-tune, by PEFT and by fsdp-convert. It prints a table."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as tf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fsdp_convert
from benchmarks.fine_tunes import SMOL

RANKS, STEPS, ALPHA, BETA = 2, 10, 32, 0.1
RATES = {"SFT": 1e-4, "SFT with DoRA": 1e-4, "DPO": 5e-6}
CASES = [("SFT", 1), ("SFT", 0.05), ("SFT", 20), ("SFT with DoRA", 1), ("DPO", 1)]  # each with a factor on its alpha


def tokens() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """SFT's batches, DPO's pairs and held-out text, from Python's manual. A rejected text has another's second half."""
    text = " ".join(" ".join(topics.values()).split())[:40_000]
    ids = torch.tensor(tf.AutoTokenizer.from_pretrained(SMOL)(text).input_ids)
    chosen = ids[2000:2128].view(-1, 32)
    rejected = torch.cat([chosen[:, :16], chosen.roll(2, 0)[:, 16:]], dim=1)
    return ids[:1280].view(STEPS, RANKS, 1, 64), torch.stack([chosen, rejected], dim=1), ids[6000:6256].view(-1, 64)


def load(folder: Path | str, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def preference(model: torch.nn.Module, pairs: torch.Tensor) -> torch.Tensor:
    """For each pair, the chosen text's log-probability less the rejected one's."""
    ids = pairs.flatten(0, 1)
    scores = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2)).view(-1, 2)
    return scores[:, 0] - scores[:, 1]


def train(rank: int, folder: Path) -> None:
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    batches, pairs, _ = tokens()
    for name, rate in RATES.items():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=16, lora_alpha=ALPHA, target_modules="all-linear", use_dora="DoRA" in name)
        model = peft.get_peft_model(load(SMOL), config)
        with torch.no_grad():
            reference = preference(model, pairs[rank::RANKS])
        fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
        trained = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
        optimizer = torch.optim.AdamW(trained.values(), rate)
        for batch in batches[:, rank]:
            if name == "DPO":
                loss = -torch.nn.functional.logsigmoid(BETA * (preference(model, pairs[rank::RANKS]) - reference))
            else:
                loss = model(batch, labels=batch).loss
            loss.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        dcp.save({"model": trained}, checkpoint_id=folder / name / "pytorch_model_fsdp_0")
    dist.destroy_process_group()


class WideProducts(torch.overrides.TorchFunctionMode):
    """bfloat16 products that are summed in float32, as on a GPU. Many CPUs' own are ten times slower."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            return function(*(None if tensor is None else tensor.float() for tensor in args)).to(args[0].dtype)
        return function(*args, **kwargs or {})


@torch.no_grad()
def measure(folder: Path) -> None:
    _, pairs, held_out = tokens()
    base = load(SMOL)
    before, reference = base(held_out).logits.double().log_softmax(-1), preference(base, pairs)
    print("| run | model | effect kept | KL | KL, computing in bfloat16 | DPO margin | `update_kept` |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for name, factor in CASES:
        options = {"base": SMOL, "lora_alpha": ALPHA * factor, "verify": "tensors", "overwrite": True}
        fsdp_convert.convert(folder / name, output=folder / "adapter", **options)
        report = fsdp_convert.convert(folder / name, output=folder / "merged", merge=True, **options)
        models = {
            "live": peft.PeftModel.from_pretrained(load(SMOL), folder / "adapter"),
            "PEFT's merge": peft.PeftModel.from_pretrained(
                load(SMOL, torch.bfloat16), folder / "adapter"
            ).merge_and_unload(),
            "fsdp-convert": load(folder / "merged", torch.bfloat16),
        }
        live = models["live"](held_out).logits.double().log_softmax(-1)
        chances, effect = live.exp(), live - before
        for label, model in models.items():
            with WideProducts():
                narrow = model(held_out).logits.double().log_softmax(-1) if label != "live" else None
            wide = model.float()(held_out).logits.double().log_softmax(-1) if label != "live" else live
            cells = [
                name if factor == 1 else f"{name}, update x {factor}",
                label,
                f"{(chances * effect * (wide - before)).sum() / (chances * effect**2).sum():.0%}",
                *("" if narrow is None else f"{(chances * (live - own)).sum(-1).mean():.1e}" for own in (wide, narrow)),
                f"{BETA * (preference(model, pairs) - reference).mean():.3f}" if name == "DPO" else "",
                f"{report.fidelity.update_kept:.3f}" if label == "fsdp-convert" else "",
            ]
            if label != "live" or name == "DPO":
                print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder),), RANKS)
        measure(Path(folder))


if __name__ == "__main__":
    main()
