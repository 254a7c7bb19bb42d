"""`watch` converts each step of a running job, whatever rotation does."""

import errno
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers as tf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import fsdp_convert
from fsdp_convert.commands import polling as poller
from fsdp_convert.commands import watch
from tests.checkpoint.reading import weights, write_step
from tests.checks.outputs import edit_json
from tests.lora.runs import ALPHA, Run, Scenario
from tests.publish.hub_server import running_hub
from tests.storage.s3_server import running_s3
from tests.training import models
from tests.training.assertions import assert_same_tensors, tensors_on_disk
from tests.training.forking import fork
from tests.training.ranks import run_on_ranks
from tests.training.recipes.trainer import make_trainer
from tests.training.starting import pretrained
from tests.training.synthetic import write_dcp


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(poller, "QUIET_SECONDS", 0.1)
    monkeypatch.setattr(poller, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(watch, "POLL_SECONDS", 0.02)


def open_files(folder, pid=None):
    """Deleted ones too, which psutil leaves out."""
    links = [os.path.realpath(link) for link in Path(f"/proc/{pid or os.getpid()}/fd").iterdir()]
    return [link for link in links if link.startswith(f"{folder}/")]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def rotate_away(folder):
    """Delete a step once it is held, as a save that lasts longer than one poll would be."""
    wait_for(lambda: {str(file) for file in folder.rglob("*") if file.is_file()} <= set(open_files(folder)))
    shutil.rmtree(folder)


def watched(tmp_path, *actions, **options):
    """Each action runs after the next report, while the watch is busy. Returns each report's name and status."""
    waiting = list(actions)
    options = {"raw": "base" not in options, "output": tmp_path / "out", "idle_timeout": 0} | options
    reports = fsdp_convert.watch(tmp_path / "run", on_report=lambda _: waiting and waiting.pop(0)(), **options)
    return [(Path(report.output).name.removeprefix("hf-checkpoint-"), report.status) for report in reports]


def test_steps_that_are_deleted_during_an_earlier_conversion_survive_with_their_side_files(run, tmp_path):
    def save_and_rotate():
        run.path = tmp_path / "saving"  # a step that is deleted within a poll of its last write can be seen half done
        for step in (20, 30):
            tokenizer, folder = models.tokenizer(), run.save(step)
            tokenizer.chat_template = f"step {step}"
            tokenizer.save_pretrained(folder)
            models.llama(rms_norm_eps=step * 1e-6).config.save_pretrained(folder)
            rotate_away(folder.rename(tmp_path / "run" / folder.name))

    run.save(10)
    assert watched(tmp_path, save_and_rotate, base=run.base) == [(step, "written") for step in ("10", "20", "30")]
    for step in (20, 30):
        output = tmp_path / f"out/hf-checkpoint-{step}"
        assert_same_tensors(tensors_on_disk(output), run.states[step])
        assert tf.AutoTokenizer.from_pretrained(output).chat_template == f"step {step}"
        assert tf.AutoConfig.from_pretrained(output).rms_norm_eps == step * 1e-6
    assert open_files(tmp_path / "run") == []


def test_a_step_that_gains_a_file_while_its_shards_are_deleted_is_not_lost(tmp_path, caplog):
    def save_and_strip():
        rotate_away(write_step(tmp_path / "saving", 2).rename(folder) / "pytorch_model_fsdp_0")
        (folder / "eval.json").write_text("{}")
        time.sleep(0.3)  # several polls

    folder = write_step(tmp_path / "run", 1).with_name("checkpoint-2")
    assert watched(tmp_path, save_and_strip) == [("1", "written"), ("2", "written")]
    assert_same_tensors(tensors_on_disk(tmp_path / "out/hf-checkpoint-2"), weights(2))
    assert "checkpoint-2" not in caplog.text


def test_a_step_waits_until_it_is_whole_and_a_restart_skips_what_is_done(tmp_path, caplog):
    index = write_step(tmp_path / "run", 1) / "pytorch_model_fsdp_0/.metadata"
    index.rename(tmp_path / "index")
    write_step(tmp_path / "run", 2)
    assert watched(tmp_path) == [("2", "written")]
    assert "checkpoint-1" in caplog.text
    assert watched(tmp_path, lambda: (tmp_path / "index").rename(index)) == [("2", "skipped"), ("1", "written")]
    assert_same_tensors(tensors_on_disk(tmp_path / "out/hf-checkpoint-1"), weights(1))


def test_failed_and_missed_steps_are_reported_and_the_rest_go_on(tmp_path, cli):
    folders = {step: write_step(tmp_path / "run", step) for step in (10, 20, 30, 60)}
    (folders[10] / "pytorch_model_fsdp_0/__1_0.distcp").unlink()
    (folders[20] / "pytorch_model_fsdp_0/.metadata").unlink()
    result = cli.inline("watch", "run", "--raw", "--idle-timeout", 0, "--json")
    result.refused("hf-checkpoint-10", "__1_0.distcp", "checkpoint-20")
    assert [report["status"] for report in result.json_lines()] == ["failed", "written", "written"]
    statuses = watched(tmp_path, lambda: None, lambda: shutil.rmtree(folders[20]), idle_timeout=0.3)
    assert sorted(statuses) == [("10", "failed"), ("20", "failed"), ("30", "written"), ("60", "written")]


def test_a_config_that_arrives_late_reaches_the_output(run, tmp_path):
    folder, config = run.save(10), models.llama(rms_norm_eps=1e-3).config
    assert watched(tmp_path, lambda: config.save_pretrained(folder), base=run.base) == [("10", "written")] * 2
    assert tf.AutoConfig.from_pretrained(tmp_path / "out/hf-checkpoint-10").rms_norm_eps == 1e-3


@pytest.mark.parametrize("where", [".", ".."], ids=["step", "run folder"])
def test_a_tokenizer_that_arrives_late_or_is_saved_again_reaches_the_output(run, tmp_path, where):
    def save_tokenizer(template):
        tokenizer = models.tokenizer()
        tokenizer.chat_template = template
        return lambda: tokenizer.save_pretrained(folder / where)

    folder = run.save(10)
    assert watched(tmp_path, save_tokenizer("one"), save_tokenizer("two"), base=run.base)[-1] == ("10", "written")
    assert tf.AutoTokenizer.from_pretrained(tmp_path / "out/hf-checkpoint-10").chat_template == "two"


def test_a_late_config_leaves_an_output_alone_that_the_user_has_edited_or_deleted(run, tmp_path):
    def edit_and_save_config():
        edit_json(edited, temperature=0.5)
        shutil.rmtree(tmp_path / "out/hf-checkpoint-20")
        models.llama(rms_norm_eps=1e-3).config.save_pretrained(run.path)

    run.save(10), run.save(20)
    edited = tmp_path / "out/hf-checkpoint-10/generation_config.json"
    assert watched(tmp_path, lambda: None, edit_and_save_config, base=run.base)[2:] == [("10", "failed")]
    assert "temperature" in edited.read_text() and not (tmp_path / "out/hf-checkpoint-20").exists()


def test_a_step_waits_for_its_trainers_marker(tmp_path):
    (marker := write_step(tmp_path / "run", 1) / "checkpoint-is-incomplete.txt").touch()
    write_step(tmp_path / "run", 2)
    assert watched(tmp_path, marker.unlink) == [("2", "written"), ("1", "written")]


def _save_in_parts(suffix, save):
    def write(state, folder):
        folder.mkdir(parents=True)
        for number, (name, tensor) in enumerate(state.items(), 1):
            save({name: tensor}, folder / f"{suffix[0]}-{number:05}-of-{len(state):05}.{suffix[1]}")

    return write


LAYOUTS = {
    "dcp": write_dcp,
    "safetensors": _save_in_parts(("model", "safetensors"), save_file),
    "torch.save": _save_in_parts(("pytorch_model", "bin"), torch.save),
}


class TwoSaves:
    """Step 1 as it was first saved, and the files of a second save, which are copied over it when asked."""

    def __init__(self, tmp_path, layout):
        self.first, self.second = ({name: torch.full((6, 4), value) for name in "abc"} for value in (1.0, 2.0))
        self.folder, self.output = tmp_path / "run/checkpoint-1", tmp_path / "out/hf-checkpoint-1"
        LAYOUTS[layout](self.first, self.folder)
        LAYOUTS[layout](self.second, tmp_path / "second")
        self.waiting = sorted((tmp_path / "second").iterdir(), reverse=True)

    def rewrite(self, count=None):
        for file in self.waiting[:count]:
            shutil.copyfile(self.waiting.pop(0), self.folder / file.name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_half_rewritten_save_never_replaces_the_output(tmp_path, caplog, layout):
    saves = TwoSaves(tmp_path, layout)
    assert watched(tmp_path, lambda: saves.rewrite(1), overwrite=True) == [("1", "written")]
    assert "checkpoint-1" in caplog.text
    saves.rewrite(1)
    assert watched(tmp_path, overwrite=True) == []
    assert_same_tensors(tensors_on_disk(saves.output), saves.first)
    saves.rewrite()
    assert watched(tmp_path) == [("1", "failed")]
    assert watched(tmp_path, overwrite=True) == [("1", "written")]
    assert_same_tensors(tensors_on_disk(saves.output), saves.second)


def test_a_step_that_is_half_rewritten_before_its_turn_is_not_published(tmp_path):
    saves = TwoSaves(tmp_path, "dcp")
    write_step(tmp_path / "run", 0)

    def rewrite_and_pause():
        saves.rewrite(1)
        time.sleep(0.3)  # several polls

    assert watched(tmp_path, rewrite_and_pause, overwrite=True) == [("0", "written")]
    assert not saves.output.exists()


def test_a_touched_shard_keeps_its_output(tmp_path, caplog):
    saves = TwoSaves(tmp_path, "dcp")
    watched(tmp_path)
    (saves.folder / "__0_0.distcp").touch()
    assert watched(tmp_path) == [("1", "skipped")] and "checkpoint-1" not in caplog.text


def test_a_step_that_fails_until_its_config_arrives_is_no_failure(run, cli, monkeypatch):
    folder, fail = run.save(10), watch._Session._fail
    monkeypatch.setattr(watch._Session, "_fail", lambda *a: (fail(*a), models.llama().config.save_pretrained(folder)))
    result = cli.inline("watch", "run", "-o", "./out", "--idle-timeout", 0, "--json").succeeded()
    assert [report["status"] for report in result.json_lines()] == ["failed", "written"]


def test_a_deleted_step_is_given_up_before_it_fills_the_disk(tmp_path, monkeypatch):
    def save_on_a_full_disk():
        monkeypatch.setattr(poller, "shutil", SimpleNamespace(disk_usage=lambda _: SimpleNamespace(total=9, free=1)))
        rotate_away(write_step(tmp_path / "run", 2))
        wait_for(lambda: not open_files(tmp_path / "run/checkpoint-2"))

    write_step(tmp_path / "run", 1)
    assert watched(tmp_path, save_on_a_full_disk) == [("1", "written"), ("2", "failed")]


def test_a_listing_that_fails_for_a_moment_does_not_end_it(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if path == str(folder) and errors:
            raise errors.pop()
        return real(path)

    folder, errors = write_step(tmp_path / "run", 1), [OSError(errno.ESTALE, "Stale file handle")]
    monkeypatch.setattr(os, "scandir", scandir)
    assert watched(tmp_path) == [("1", "written")] and not errors


def _terminate_once_converted():
    def terminate():
        wait_for(Path("hf-checkpoint-1").exists)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Timer(0.5, write_step, (Path("run"), 1)).start()
    threading.Thread(target=terminate, daemon=True).start()


def test_it_waits_for_the_run_folder_and_stops_cleanly_on_sigterm(cli, tmp_path):
    assert cli("watch", "run", "--raw", before=_terminate_once_converted).succeeded().stderr == ""
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hf-checkpoint-1", "run"]


def test_it_prints_a_line_for_each_step_and_no_note_twice(run, cli):
    for step in (10, 20, 30):
        run.save(step)
    lines = cli.inline("watch", "run", "--base", "base", "--idle-timeout", 0).succeeded().stdout.splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["checkpoint-10", "checkpoint-20", "checkpoint-30"]
    assert len(lines) > 3  # the note on the absent tokenizer


def test_a_watch_that_never_saw_a_step_fails(cli):
    cli.inline("watch", "runn", "--idle-timeout", 0).refused("runn")


def stopper(waited):
    state = {"args": {"early_stopping_patience": 2}, "attributes": {"early_stopping_patience_counter": waited}}
    return {"EarlyStoppingCallback": state, "TrainerControl": {"args": {"should_training_stop": True}}}


@pytest.mark.parametrize("last", [{"max_steps": 20}, {"max_steps": 90, "stateful_callbacks": stopper(2)}])
def test_it_ends_with_the_step_that_trainer_calls_the_last(run, tmp_path, last):
    run.save(5, max_steps=5)  # of a shorter run, which was then extended
    run.save(10, max_steps=20, stateful_callbacks=stopper(1))  # saved on pre-emption
    save_later = threading.Timer(0.5, run.save, [20], last)
    statuses = watched(tmp_path, lambda: None, save_later.start, idle_timeout=None)
    assert statuses == [(step, "written") for step in ("5", "10", "20")]


def test_it_ends_when_the_trainers_state_comes_after_the_output_was_used_and_deleted(tmp_path):
    def use_and_finish():
        shutil.rmtree(tmp_path / "out/hf-checkpoint-1")
        (tmp_path / "run/checkpoint-1/trainer_state.json").write_text('{"global_step": 1, "max_steps": 1}')

    write_step(tmp_path / "run", 1)
    (tmp_path / "run/checkpoint-1/trainer_state.json").unlink(missing_ok=True)
    assert watched(tmp_path, use_and_finish, idle_timeout=None) == [("1", "written")]


@pytest.mark.parametrize("spoilt", ["run/checkpoint-20/pytorch_model_fsdp_0/__1_0.distcp", "out/hf-checkpoint-20"])
def test_it_ends_with_a_failure_if_the_last_step_cannot_be_converted(run, tmp_path, monkeypatch, spoilt):
    monkeypatch.setattr(watch, "LATE_FILE_SECONDS", 0.1)
    run.save(20, max_steps=20)
    (tmp_path / "out").mkdir()
    (tmp_path / spoilt).write_bytes(b"x")
    assert watched(tmp_path, idle_timeout=None) == [("20", "failed")]


def test_it_ends_although_trainer_deletes_its_last_step_to_keep_the_best(run, tmp_path):
    def delete_last():
        rotate_away(last)
        time.sleep(0.3)  # several polls

    run.save(10, max_steps=20)
    last = run.save(20, max_steps=20)
    assert watched(tmp_path, delete_last, idle_timeout=None) == [("10", "written"), ("20", "written")]


def test_master_weights_that_follow_their_rounded_copy_replace_its_output(tmp_path):
    masters = {"head.weight": torch.randn(6, 4)}
    (folder := tmp_path / "run/checkpoint-1").mkdir(parents=True)
    save_file({name: tensor.bfloat16() for name, tensor in masters.items()}, folder / "model.safetensors")
    statuses = watched(tmp_path, lambda: torch.save(masters, folder / "pytorch_model_fsdp.bin"))
    assert statuses == [("1", "written")] * 2
    assert_same_tensors(tensors_on_disk(tmp_path / "out/hf-checkpoint-1"), masters)


def test_an_adapter_waits_for_a_late_config_and_is_refused_if_none_comes(tmp_path, monkeypatch):
    def convert_and_add_config(*arguments, convert=watch.convert):
        try:
            return convert(*arguments)
        except fsdp_convert.ModelError:
            lora.model.peft_config["default"].save_pretrained(folder)
            raise

    monkeypatch.setattr(watch, "LATE_FILE_SECONDS", 0.1)
    lora = Run(Scenario(), tmp_path)
    (tmp_path / "run").mkdir()
    folder = lora.save().rename(tmp_path / "run/checkpoint-1")
    with pytest.raises(fsdp_convert.ModelError, match="--lora-alpha"):
        watched(tmp_path, base=lora.base, idle_timeout=None)
    monkeypatch.setattr(watch, "convert", convert_and_add_config)
    assert watched(tmp_path, base=lora.base) == [("1", "written")]
    assert json.loads((tmp_path / "out/hf-checkpoint-1/adapter_config.json").read_text())["lora_alpha"] == ALPHA


def test_a_command_gets_each_output_as_one_word_and_is_repeated_only_if_it_failed(tmp_path, cli, monkeypatch, capfd):
    write_step(tmp_path / "run", 1), write_step(tmp_path / "run", 2)
    monkeypatch.setenv("LOCAL_RANK", "3")
    script = 'echo "$1|$2|$LOCAL_RANK" | tee -a seen; test $1 = 2 -o -e mended'
    (tmp_path / "hook").write_text(script)
    out = "my {step}; touch oops"
    words = ("watch", "run", "--raw", "-o", out, "--idle-timeout", 0, "--json", "--exec", "sh hook {step} {output}")
    reports = cli.inline(*words).refused("hf-checkpoint-1").json_lines()
    assert [report["command"] for report in reports if report["status"] == "failed"] == [
        ["sh", "hook", "1", f"{out}/hf-checkpoint-1"]
    ]
    (tmp_path / "mended").touch()
    cli.inline(*words).succeeded()
    assert (tmp_path / "seen").read_text().splitlines() == [f"{step}|{out}/hf-checkpoint-{step}|" for step in (1, 2, 1)]
    assert not (tmp_path / "oops").exists() and capfd.readouterr().out == ""


def test_a_command_holds_up_only_the_replacing_of_its_own_output(tmp_path, monkeypatch):
    def save_again_and_go_on():
        wait_for(Path("seen").exists)
        saves.rewrite()
        time.sleep(0.3)  # several polls
        write_step(tmp_path / "run", 2)

    monkeypatch.chdir(tmp_path)
    saves = TwoSaves(tmp_path, "dcp")
    read = 'cksum < "$0/model.safetensors" >> seen'
    command = ["sh", "-c", f"{read}; until test -d out/hf-checkpoint-2; do sleep 0.02; done; {read}", "{output}"]
    statuses = watched(tmp_path, save_again_and_go_on, overwrite=True, exec=command)
    assert statuses == [("1", "written"), ("2", "written"), ("1", "written")]
    before, after, _, _, replaced, _ = Path("seen").read_text().splitlines()
    assert before == after != replaced


def test_an_interrupt_waits_for_the_running_command_and_reports_the_others(tmp_path, monkeypatch):
    def interrupt():
        wait_for(Path("began").exists)
        threading.Timer(0.3, Path("go").touch).start()
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    write_step(tmp_path / "run", 1), write_step(tmp_path / "run", 2)
    command = "sh -c 'touch began; until test -e go; do sleep 0.02; done; touch ended-{step}'"
    assert watched(tmp_path, lambda: None, interrupt, exec=command)[-1] == ("2", "failed")
    assert [path.name for path in tmp_path.glob("ended-*")] == ["ended-1"]


@pytest.mark.parametrize("command", ["GPU=1 eval.sh", "sh 'unclosed", " "])
def test_a_command_that_cannot_run_is_refused_before_any_step_is_saved(cli, command):
    cli.inline("watch", "run", "--exec", command).refused("--exec", status=2)


def test_a_wrong_base_fails_before_any_step_is_saved(cli):
    cli.inline("watch", "run", "--base", "./absent").refused("absent")


@pytest.mark.slow
def test_each_step_goes_to_a_bucket_and_to_its_own_branch(tmp_path):
    write_step(tmp_path / "run", 1), write_step(tmp_path / "run", 2)
    with running_s3(tmp_path) as s3, running_hub(tmp_path / "home") as hub:
        options = {"output": f"s3://{s3.new_bucket()}/out", "push_to_hub": "alice/tuned"}
        options["exec"] = ["mkdir", f"{tmp_path}/ran-{{step}}"]  # which fails if it is run twice
        hub.fail("commit", 403)
        reports = fsdp_convert.watch(tmp_path / "run", raw=True, idle_timeout=0, **options)
        assert all("403" in report.failure for report in reports) and len(reports) == 2
        hub.faults.clear()
        assert watched(tmp_path, **options) == [("1", "skipped"), ("2", "skipped")]
        assert_same_tensors(tensors_on_disk(Path(snapshot_download("alice/tuned", revision="step-1"))), weights(1))
        report = fsdp_convert.verify(options["output"], against=tmp_path / "run")
    assert [step.step for step in report.safe_to_delete] == [1, 2]


def _watch_together(folder):
    def rotate(report):
        if report.source.step == 1:
            rotate_away(write_step(folder / "run", 2))

    options = {"raw": True, "output": folder, "max_shard_size": 100, "idle_timeout": 0}
    return [
        report.status for report in fsdp_convert.watch(folder / "run", on_report=rotate, distributed=True, **options)
    ]


@pytest.mark.slow
def test_ranks_share_the_work_on_a_deleted_step(tmp_path):
    write_step(tmp_path / "run", 1)
    assert run_on_ranks(2, _watch_together, tmp_path) == [["written", "written"]] * 2
    assert_same_tensors(tensors_on_disk(tmp_path / "hf-checkpoint-2"), weights(2))


class _SaveTruth(tf.TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        tensors = {name: value.full_tensor() for name, value in model.state_dict().items()}
        if state.is_world_process_zero:
            save_file(tensors, f"truth-{state.global_step}.safetensors")
        time.sleep(1)  # a step's time


def _train(steps):
    trainer = make_trainer(pretrained(), output_dir="run", max_steps=steps, save_steps=1, save_total_limit=1)
    trainer.add_callback(_SaveTruth())
    trainer.train()


@pytest.mark.slow
def test_every_step_of_a_trainer_that_keeps_only_one_is_converted(tmp_path):
    models.llama().save_pretrained(tmp_path / "start")
    job = fork(_watch_to_the_end, cwd=tmp_path)
    try:
        run_on_ranks(2, _train, 14, cwd=tmp_path)
        job.join(120)
        assert job.exitcode == 0
    finally:
        job.kill()
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-14"]
    for step in range(1, 15):
        truth = load_file(tmp_path / f"truth-{step}.safetensors")
        assert_same_tensors(tensors_on_disk(tmp_path / f"hf-checkpoint-{step}"), truth)


def _watch_to_the_end():
    fsdp_convert.watch("run", base="start")


@pytest.mark.slow
def test_memory_and_open_files_are_flat_over_a_hundred_steps(run, tmp_path, caplog):
    caplog.set_level("WARNING", "c10d-NullHandler-dcp_logger")  # pytest would keep every record
    process, template, samples = psutil.Process(), run.save(1), []

    def save_next():
        samples.append((process.memory_info().rss, process.num_fds()))
        shutil.rmtree(run.path / f"checkpoint-{len(samples) - 1}", ignore_errors=len(samples) < 3)
        shutil.copytree(tmp_path / "template", run.path / f"checkpoint-{len(samples) + 1}")

    shutil.copytree(template, tmp_path / "template")
    assert [status for _, status in watched(tmp_path, *[save_next] * 99, base=run.base)] == ["written"] * 100
    print(f"resident MB and open files after steps 10 and 99: {samples[9]}, {samples[-1]}")
    assert samples[-1][0] - samples[9][0] < 15e6
    assert samples[-1][1] <= samples[9][1] + 2
