"""Under default settings no command deletes a user's file, passes a row on, or contacts anybody."""

import base64
import gzip
import http.server
import io
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
import tiny

from unlearn_lab import run
from unlearn_lab.errors import UserError, keep_private, without_rows
from unlearn_lab.sweep.arguments import CONF, parse
from unlearn_lab.sweep.compose import jobs_of

MARKER = "qzxvmarker"
OWN = [
    *("report/figures/01_overview.png", "report/tables/2024_patients.csv", "report/.draft/notes.tex", "report/.lock"),
    *("report/index.html.draft", "store/photos/2024.01/a.jpg", "store/photos/poetry.lock", "store/unlearn/mine/a.txt"),
    *(f"store/finetune/{'0' * 24}/epoch-1.safetensors", "store/llc/old.partial/a.npz", "wandb/offline-run-1-mine/a"),
    *("runs/mine/multirun.yaml", "runs/mine/tuning/notes.txt", "runs/mine/report/figures/02_mine.pdf", "notes.txt"),
]
QUICK = [*tiny.SHORT, "verdict.always=true", "verdict.steps=2", "evaluation.max_new_tokens=4", "relearn.epochs=0"]


def contents(data):
    """The bytes of a file, and of all that is packed in it."""
    yield data
    with suppress(OSError, EOFError):
        yield gzip.decompress(data)
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        yield from map(archive.read, archive.namelist())
    if data.startswith(b"PAR1"):
        table = pd.read_parquet(io.BytesIO(data))
        yield (table.to_csv() + str(table.attrs)).encode()
    for stream in re.findall(rb"stream\n(.*?)endstream", data, re.DOTALL):  # of a PDF
        with suppress(zlib.error):
            yield zlib.decompress(stream)
    yield from map(base64.b64decode, re.findall(rb"base64,([\w+/=]+)", data))


def marked(folder, *apart):
    files = (path for path in folder.rglob("*") if path.is_file() and not any(map(path.is_relative_to, apart)))
    return [path for path in files if any(MARKER.encode() in part.lower() for part in contents(path.read_bytes()))]


@pytest.fixture
def people(tmp_path, monkeypatch):
    """The overrides of a job on questions in `data`, each of whose cells holds the marker."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for seed, name in enumerate(("lm", "other")):
        tiny.save_language_model(tmp_path / name, seed, hidden_size=8)
    for role in ("forget", "retain", "holdout"):
        rows = [
            {
                "question": f"Who is {MARKER} {role} {n}?",
                "answer": f"{MARKER} {n}",
                "person": f"{MARKER} {role} {n // 2}",
            }
            for n in range(8)
        ]
        tiny.write_jsonl(Path("data", role, "rows.jsonl"), rows)
    return ["data=qa", "data.group_column=person", "data.max_length=64", "data.held_out_rows=0", "data.extra_rows=0"]


def files(form="data.{}=data/{}/rows.jsonl"):
    return [part for role in ("forget", "retain", "holdout") for part in form.format(role, role).split()]


@pytest.mark.slow
def test_every_command_leaves_the_users_files_and_keeps_the_rows_in_the_store(people, tmp_path, capfd, monkeypatch):
    for name in OWN:
        tiny.write_jsonl(Path(name), [name])
    Path("loud.py").write_text(
        "from unlearn_lab.methods.ga import GradientAscent\n"
        "class Loud(GradientAscent):\n"
        "    def loss(self, forget, retain):\n"
        "        raise KeyError(self.context.documents['forget'].question.iloc[0][:18])\n"
    )
    Path("data/headless.csv").write_text("".join(f"Who is {MARKER} {n}?,It is {MARKER} {n}.\n" for n in range(8)))
    Path("data/request.txt").write_text("1\n2\n5\n6\n")
    tiny.save_questions(Path("data/tofu"))
    for path in Path("data/tofu").iterdir():
        path.write_text(path.read_text().replace("keeps", MARKER))
    monkeypatch.delitem(sys.modules, "loud", raising=False)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    common = [*QUICK, "model.name=./lm", "output_dir=.", "sweep=mine"]
    job = [*common, *people, *files()]
    by_number = [*common, *people, "data.retain=data/retain", "forget=ids", "forget.file=data/request.txt"]
    audit = ["audit", "--original", "lm", "--unlearned", "other", *files("--{} data/{}"), "--out", ".", *people[:3]]
    grid = ["calibration.step_sizes=[1e-7]", "calibration.localizations=[100]", "llc=quick", "llc.chains=2"]
    commands = [
        (0, ["-m", *job, "method=ga,npo", "--dry-run"]),
        (0, [*job, "method=npo", "unlearn.lora_rank=2", "retrain.repeats=1", "logger=wandb", "report=true"]),
        (0, by_number),
        (0, [*common, "data=tofu", "data.source=data/tofu", "data.max_length=64", "verdict.tests=[]"]),
        (0, [*job, "data.retain=data/headless.csv", "verdict.tests=[]"]),
        (1, [*job, "method._target_=loud.Loud"]),
        (2, [*job, "data.max_length=4"]),
        (0, ["tune", *job, "tune.trials=1", "tune.seeds=1", "verdict.tests=[]"]),
        (0, [*audit, "llc=none", "verdict.steps=2", "evaluation.max_new_tokens=4"]),
        (0, ["report", "runs"]),
        (0, ["workspace", "--entity", "someone", "--dry-run"]),
        (0, ["store", "list", "."]),
    ]
    for status, arguments in commands:
        assert tiny.command(*arguments) == status, arguments
    assert tiny.command("calibrate", *job, *grid) in (0, 1)
    assert tiny.command("export", next(Path("runs/mine").glob("*_npo_*")), "--out", "exported") == 0
    for record in Path("runs").glob("*/*/error.log"):
        assert "KeyError: <text>" in record.read_text()
        (record.parent / "job.json").unlink()  # or pruning would wait for this job
    assert tiny.command("store", "prune", ".", "--yes", "--unclaimed") == 0

    assert {path: path.read_bytes() for path in before} == before
    assert marked(tmp_path, tmp_path / "store", tmp_path / "data") == []
    assert MARKER not in "".join(capfd.readouterr()).lower()


def test_show_text_brings_the_text_back_and_the_next_run_takes_it_out(people, tmp_path):
    job = [*QUICK, *people, "model.name=./lm", "data.retain=data/retain", "forget=random", "forget.count=4"]
    run([*job, "verdict.tests=[]", "show_text=true"])
    assert {path.name for path in marked(Path("outputs/runs"))} == {"rows.parquet", "forget_set.jsonl"}
    run([*job, "verdict.tests=[]"])
    assert (marked(Path("outputs/runs")), tiny.computed(Path("outputs"))) == ([], set())
    listed = (tiny.only_job(Path("outputs")) / "forget_set.jsonl").read_text().splitlines()
    assert [set(json.loads(line)) for line in listed] == [{"row", "score"}] * 4


def test_text_is_shown_by_default_only_for_generated_and_public_rows(monkeypatch):
    monkeypatch.setenv("UNLEARN_LAB_DATA", "copies")
    shipped = {path.stem for path in (CONF / "data").glob("*.yaml")} - {"text", "qa", "labelled"}
    assert all(job.show_text for job in jobs_of(parse(["-m", "model=hf", "model.name=m", f"data={','.join(shipped)}"])))
    cases = {
        "": True,
        "data=tofu": True,
        "data=tofu data.source=copies/tofu": True,
        "data=tinystories_oz": True,
        "data=tofu data.source=mine": False,
        "data=tofu data.forget=copies/mine.csv": False,
        "data=people data.holdout=mine.csv": False,
        "data=qa data.retain=a data.forget=b show_text=true": True,
    }
    assert {line: jobs_of(parse(line.split()))[0].show_text for line in cases} == cases


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("KeyError: 'Ada Frost'", "KeyError: '<text>'"),
        ("could not convert 'lives in Os...' to float", "could not convert <text> to float"),
        ("no entry for Ada Frost in 'weights'", "no entry for <text> in 'weights'"),
        ("bad row: has a weight of 8 or so", "bad row: <text> or so"),
        ("no attribute 'lives'", "no attribute 'lives'"),
        (repr("She lives in Oslo.\nIt's cold."), "<text>"),
    ],
)
def test_a_row_is_taken_out_of_another_programs_message(message, shown):
    keep_private(lambda: ["Ada Frost", "Bo has a weight of 80 kg", "She lives in Oslo.\nIt's cold."])
    try:
        assert without_rows(message) == shown
    finally:
        keep_private(list)


@pytest.mark.slow
def test_a_job_on_local_files_contacts_nobody(people):
    asked = []

    class StandIn(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_POST = do_CONNECT = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kept = {name: value for name, value in os.environ.items() if not re.match("(?i)HF_|WANDB_|.*_PROXY", name)}
        ours = dict.fromkeys(
            ("HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "WANDB_BASE_URL"), f"http://127.0.0.1:{server.server_port}"
        )
        job = [*QUICK, *people, *files("data.{}=data/{}"), "model.name=./lm", "logger=wandb", "verdict.tests=[]"]
        environment = kept | ours | {"HOME": str(Path.cwd()), "NO_PROXY": "127.0.0.1"}
        subprocess.run([sys.executable, "-m", "unlearn_lab", *job], env=environment, check=True, timeout=200)
        server.shutdown()
    assert asked == []


@pytest.mark.parametrize("name", ["rows.csv", "rows.json"])
def test_a_row_that_was_taken_for_a_header_is_not_quoted(tmp_path, name):
    content = {".csv": "Ada Frost,Oslo,flu\nBo Nash,Lima,none\n", ".json": '{"Ada Frost": "flu", "Bo Nash": "none"}'}
    (tmp_path / name).write_text(content[Path(name).suffix])
    with pytest.raises(UserError, match="no header") as refused:
        tiny.read(tmp_path / name)
    assert "frost" not in str(refused.value).lower()


def test_a_folder_of_data_keeps_its_own_store_and_runs(people):
    for part in ("store", "runs", "wandb"):
        tiny.write_jsonl(Path("shop", part, "rows.jsonl"), [{"question": f"Which {part}?", "answer": "Ours."}])
    run([*QUICK, *people, *files(), "data.retain=shop", "model.name=./lm", "output_dir=shop", "verdict.tests=[]"])
    assert len(tiny.read("shop", answers=True)) == 3


def test_a_copy_of_tofu_is_public_until_it_holds_a_row_of_ones_own(real_data, tmp_path):
    line = ["data=tofu", f"data.source={shutil.copytree(real_data / 'tofu', tmp_path / 'copy')}"]
    assert jobs_of(parse(line))[0].show_text
    with (tmp_path / "copy/retain_perturbed.jsonl").open("a") as file:
        file.write(json.dumps({"question": "Who?", "answer": "Ada."}) + "\n")
    assert not jobs_of(parse(line))[0].show_text
