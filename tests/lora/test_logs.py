"""The alpha, from the arguments that trainers and trackers log. The files imitate theirs, around a real adapter."""

import json
import sqlite3
from contextlib import closing

import pytest
import yaml

import fsdp_convert
from fsdp_convert import ModelError
from tests.lora.runs import ALPHA, Scenario, lora, written_config
from tests.training.assertions import codes, note_text

WANDB = "wandb/run-20250101_120000-abc/files/config.yaml"
MLFLOW = "mlruns/0/abc/params"
SWIFT = {"tuner_backend": "peft", "lora_rank": 4, "lora_alpha": 12.0, "init_weights": "true", "adapters": []}
FACTORY = {"finetuning_type": "lora", "lora_rank": 4, "output_dir": "saves/run"}
AXOLOTL = {"adapter": "lora", "lora_r": 4, "lora_alpha": ALPHA, "lora_model_dir": None, "output_dir": "./saves/run/"}


def wandb(output="saves/run", **fields):
    return {"output_dir": output, "peft_config": {"default": {"r": 4, "lora_alpha": ALPHA} | fields}}


def log(project, path, arguments):
    file = project / path
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.name == "mlflow.db":
        with closing(sqlite3.connect(file)) as database, database:
            database.execute("CREATE TABLE params (key, value, run_uuid)")
            database.executemany("INSERT INTO params VALUES (?, ?, 'a')", [(k, str(v)) for k, v in arguments.items()])
    elif file.name == "params":
        file.mkdir()
        for name, value in arguments.items():
            (file / name).write_text(str(value))
    elif "wandb" in path:
        file.write_text(yaml.safe_dump({name: {"value": value} for name, value in arguments.items()}))
    else:
        file.write_text(json.dumps(arguments) if file.suffix == ".json" else yaml.safe_dump(arguments))


def logged(run, logs):
    """The run's folder, in a project with these logs."""
    (folder := run.folder / "saves/run").mkdir(parents=True)
    run.save().rename(folder / "checkpoint-5")
    for path, arguments in logs.items():
        log(run.folder, path, arguments)
    return folder


@pytest.mark.parametrize(
    ("path", "arguments", "trained"),
    [
        ("saves/run/args.json", SWIFT | {"use_rslora": True, "output_dir": "/other/host/run"}, {"use_rslora": True}),
        ("saves/run/checkpoint-5/args.json", SWIFT | {"output_dir": "/before/renaming"}, {}),
        ("saves/run/training_args.yaml", FACTORY, {"lora_alpha": 8}),
        (
            "saves/run/sft.yaml",
            FACTORY | {"lora_alpha": ALPHA, "pissa_init": True, "pissa_iter": -1},
            {"init_lora_weights": "pissa"},
        ),
        ("saves/run/lora.yml", AXOLOTL | {"lora_alpha_pattern": {"q_proj": 2}}, {"alpha_pattern": {"q_proj": 2}}),
        (WANDB, wandb(use_rslora=True) | {"lora_alpha": 99}, {"use_rslora": True}),
        (MLFLOW, AXOLOTL | {"use_rslora": False}, {}),
        ("mlflow.db", AXOLOTL | {"use_dora": True}, {"use_dora": True}),
    ],
    ids=["swift", "swift-step", "factory-default", "factory-pissa", "axolotl", "wandb", "mlflow", "mlflow-database"],
)
def test_the_runs_log_gives_the_live_models_scale_and_start(start, path, arguments, trained):
    run = start(Scenario(lora(**trained)))
    folder = logged(run, {path: arguments})
    report = run.convert(folder, lora_alpha=None)
    run.assert_adapter(report)
    assert path in note_text(report, "alpha-from-log")
    assert fsdp_convert.inspect(folder).adapters[0]["lora_alpha"] == trained.get("lora_alpha", ALPHA)


@pytest.mark.parametrize(
    "logs",
    [
        {"saves/run/args.json": SWIFT | {"lora_rank": 8}},
        {"saves/run/args.json": SWIFT | {"use_dora": True}},
        {"saves/run/args.json": SWIFT | {"output_dir": "/output/another"}},
        {"saves/run/args.json": SWIFT | {"resume_from_checkpoint": "earlier/checkpoint-2"}},
        {"saves/run/sft.yaml": FACTORY | {"adapter_name_or_path": "earlier"}},
        {"saves/run/lora.yml": AXOLOTL | {"lora_alpha": "${ALPHA}"}},
        {"saves/run/lora.yml": ["not", "arguments"]},
        {"lora.yml": AXOLOTL},  # it is edited for the next run
        {WANDB: wandb("other/run")},
        {WANDB: wandb(), WANDB.replace("abc", "xyz"): wandb(lora_alpha=16)},
    ],
)
def test_a_log_that_is_not_shown_to_be_this_adapters_is_not_believed(start, logs):
    run = start()
    with pytest.raises(ModelError, match="--lora-alpha"):
        run.convert(logged(run, logs), lora_alpha=None)


def test_the_given_alpha_settles_between_logs_and_outranks_them(start):
    run = start(Scenario(lora(use_rslora=True)))
    folder = logged(run, {WANDB: wandb(lora_alpha=16), WANDB.replace("abc", "xyz"): wandb(use_rslora=True)})
    run.assert_adapter(run.convert(folder, lora_alpha=ALPHA))
    report = run.convert(folder, lora_alpha=5)
    assert (written_config(report)["lora_alpha"], codes(report, "warning")) == (5, {"alpha-conflict"})


@pytest.mark.parametrize(
    "logs",
    [
        {"saves/run/lora.yml": AXOLOTL | {"peft": {"loftq_config": {"loftq_bits": 4}}}},
        {"saves/run/lora.yml": AXOLOTL | {"peft_layer_replication": [[1, 2], [0, 1]]}},
        {"saves/run/lora.yml": AXOLOTL, WANDB: wandb(use_rslora=True)},
    ],
)
def test_what_the_logs_cannot_settle_needs_the_adapters_config(start, logs):
    run = start()
    with pytest.raises(ModelError, match=r"lora\.yml.*--adapter-config"):
        run.convert(logged(run, logs))
