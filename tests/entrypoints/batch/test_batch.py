"""Batch jobs: their answers, and that no row is lost."""

import asyncio
import contextlib
import dataclasses
import json
import shutil
import signal
import sqlite3
import subprocess
import sys

import jax
import pandas as pd
import pyarrow as pa
import pytest
import serving
import tiny
from openai.types import Completion
from openai.types.chat import ChatCompletion

import atom_jax
from atom_jax import SamplingParams, run_batch
from atom_jax.engine.core import Engine
from atom_jax.entrypoints.batch import journal
from atom_jax.entrypoints.cli import main
from atom_jax.text import prompts

TEXTS = [f"Rivers flow {'go ' * (index % 5)}{index}" for index in range(30)]
SEEDED = {"seed": 3, "max_tokens": 6, "ignore_eos": True}
FLAGS = [*serving.TINY_FLAGS, "--seed=3", "--max-tokens=6", "--ignore-eos", "--column=text"]


@pytest.fixture
def source(tmp_path):
    frame = pd.DataFrame({"id": [f"{index:04}" for index in range(30)], "text": TEXTS})
    frame.to_csv(tmp_path / "in.csv", index=False)
    return tmp_path / "in.csv"


@pytest.fixture(scope="module")
def expected(params):
    each = [SamplingParams(**SEEDED | {"seed": 3 * 2**32 + index}) for index in range(30)]
    with tiny.engine(params) as llm:
        return [output.text for output in llm.generate(TEXTS, each, use_tqdm=False)]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def job(source, model, **changes):
    options = {"output": source.with_name("out.jsonl"), "column": "text", "use_tqdm": False}
    return run_batch(source, model, **options | tiny.SIZES | SEEDED | changes)


def assert_finished(source, expected):
    rows = lines(source.with_name("out.jsonl"))
    assert [(row["id"], row["output"]) for row in rows] == [
        (f"{index:04}", text) for index, text in enumerate(expected)
    ]
    assert sorted(path.name for path in source.parent.iterdir()) == ["in.csv", "out.jsonl"]


@contextlib.contextmanager
def interrupted(after=25):
    step, steps = Engine.step, iter(range(after))

    def counted(self):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return step(self)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "step", counted)
        yield


def test_the_command(source, folder, expected, capsys):
    command = ["batch", str(source), f"--model={folder}", f"--output={source.parent}/out.jsonl"]
    assert main([*command, *FLAGS]) == 0
    assert_finished(source, expected)
    shown = capsys.readouterr().err
    assert "30/30" in shown
    assert "tokens/s" in shown
    assert "30 rows: 0 failed, 30 answered (30 truncated), 180 tokens generated." in shown
    assert main([*command, *FLAGS, "--seed=4"]) == 1
    assert "exists. Pass --overwrite" in capsys.readouterr().err
    assert_finished(source, expected)
    assert main([*command, *FLAGS, "--seed=4", "--overwrite"]) == 0
    assert [row["output"] for row in lines(source.with_name("out.jsonl"))] != expected


def test_a_template_and_a_schema_from_files(source, folder, params):
    (template := source.with_name("t.txt")).write_text("{ID}: {text} {}\r\n", "utf-16")
    (schema := source.with_name("s.json")).write_text('{"enum": [1, 2]}', "utf-8-sig")
    files = [f"--template={template}", f"--json-schema={schema}", f"-o{source.parent}/out.tsv"]
    flags = [flag for flag in FLAGS if flag != "--ignore-eos"]
    assert main(["batch", str(source), f"--model={folder}", *flags, *files]) == 0
    found = pd.read_csv(source.with_name("out.tsv"), sep="\t")
    assert (set(found.output), set(found.finish_reason)) == ({1, 2}, {"stop"})
    assert found.prompt_tokens[0] == len(params.tokenizer.encode(f"0000: {TEXTS[0]} {{}}"))


def test_tables_in_memory_come_back_as_they_were_given(llm, expected):
    frame = pd.DataFrame({"text": TEXTS, 5: pd.Categorical("ab"[i % 2] for i in range(30))})
    frame.index = [7] * 30
    found = run_batch(frame, llm, column="text", **SEEDED)
    pd.testing.assert_frame_equal(found[frame.columns], frame, check_column_type=False)
    assert (found.output.tolist(), found.completion_tokens.sum()) == (expected, 180)
    table = run_batch(pa.table({"text": TEXTS}), llm, sampling_params=SamplingParams(**SEEDED))
    assert table["output"].to_pylist() == expected
    assert table.schema.field("error").type == pa.string()
    assert run_batch(frame[:0], llm, column="text").shape == (0, 7)


def test_a_bad_row_gets_its_error_and_the_others_their_answers(llm, expected):
    texts = [*TEXTS[:2], None, " ", "x" * 600, "\ud800", {"a": 1}, float("nan"), *TEXTS[8:]]
    found = run_batch({"text": texts}, llm, **SEEDED)
    assert found["output"] == [*expected[:2], *[None] * 6, *expected[8:]]
    causes = "blank", "blank", "more than max_model_len", "surrogate", "not text", "blank"
    assert all(cause in error for cause, error in zip(causes, found["error"][2:8], strict=True))
    assert found["finish_reason"] == ["length"] * 2 + ["error"] * 6 + ["length"] * 22


@pytest.mark.parametrize("options", [{}, {"template": "{text}?"}, {"system": "ok"}])
def test_a_huge_cell_fails_alone_before_it_is_tokenised(tmp_path, llm, monkeypatch, options):
    huge = "go " * 100_000  # above the csv module's own limit too
    texts = ["go", huge, str(serving.user(huge)), "go"]
    pd.DataFrame({"text": texts}).to_csv(source := tmp_path / "in.csv")
    encode, lengths = prompts.encode, []

    def measured(tokenizer, text, **flags):
        lengths.append(len(text))
        return encode(tokenizer, text, **flags)

    monkeypatch.setattr(prompts, "encode", measured)
    run_batch(source, llm, output=tmp_path / "out.jsonl", column="text", max_tokens=1, **options)
    failed = ["far more than" in str(row["error"]) for row in lines(tmp_path / "out.jsonl")]
    assert failed == [False, True, True, False]
    assert max(lengths) < 1000


def test_a_line_with_a_bad_grammar_or_a_huge_prompt_fails_alone(tmp_path, llm):
    bodies = [
        {"messages": serving.user("go"), "structured_outputs": {"regex": "(unclosed"}},
        {"messages": serving.user("go " * 100_000)},
        {"messages": serving.user("go"), "max_tokens": 1},
    ]
    given = [{"custom_id": "a", "url": "/v1/chat/completions", "body": body} for body in bodies]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, given)))
    run_batch(source, llm, output=tmp_path / "out.jsonl")
    found = lines(tmp_path / "out.jsonl")
    assert [line["response"]["status_code"] for line in found] == [400, 400, 200]
    assert "characters" in found[1]["error"]["message"]


def test_chat_in_every_form(llm):
    greedy, turns = SamplingParams(temperature=0), serving.user("go")
    system = [{"role": "system", "content": "ok"}]
    plain, opened = (out.text for out in llm.chat([turns, system + turns], greedy, False))
    assert plain != opened

    def answers(cells, **options):
        return run_batch({"a": cells}, llm, sampling_params=greedy, **options)["output"]

    assert answers([turns, json.dumps(turns), str(turns)]) == [plain] * 3
    assert answers(["go"], chat=True) == answers(["o"], template="g{a}", chat=True) == [plain]
    assert answers(["go", turns, system + turns], system="ok") == [opened] * 3


def test_several_completions_and_logprobs(llm):
    fields = {"n": 2, "logprobs": 1, "prompt_logprobs": 0, "max_tokens": 3, "seed": 0}
    (row,) = run_batch(pa.table({"output": ["go"]}), llm, prefix="new_", **fields).to_pylist()
    (direct,) = llm.generate("go", SamplingParams(**fields))
    assert row["new_output"] == [completion.text for completion in direct.outputs]
    drawn = [entry[0] for entry in json.loads(row["new_logprobs"][1])]
    assert [token["id"] for token in drawn] == direct.outputs[1].token_ids
    total = sum(token["logprob"] for token in drawn)
    assert total == pytest.approx(direct.outputs[1].cumulative_logprob, abs=1e-4)
    assert len(json.loads(row["new_prompt_logprobs"])) == row["new_prompt_tokens"]


def test_the_engine_stays_full_and_takes_in_few_rows(llm, monkeypatch):
    step, held = Engine.step, []
    monkeypatch.setattr(
        Engine, "step", lambda self: (held.append(len(self.outputs.sequences)), step(self))[1]
    )
    found = run_batch({"text": TEXTS * 2}, llm, stop_token_ids=range(0, 250, 9), seed=0)
    assert len(set(found["completion_tokens"])) > 9
    assert max(held) == 8
    short = next(index for index, count in enumerate(held) if index > 9 and count < 4)
    assert max(held[short:]) < 4  # only once no row is left


def test_an_interrupted_job_resumes_unless_something_changed(
    source, folder, expected, tmp_path_factory
):
    with interrupted():
        job(source, folder)
    assert sorted(path.name for path in source.parent.iterdir()) == ["in.csv", "out.jsonl.progress"]

    moved = shutil.copytree(folder, tmp_path_factory.mktemp("moved") / "model")
    retrained = shutil.copytree(folder, moved.with_name("retrained"))
    tensors = tiny.tensors_of("llama")
    tensors["model.norm.weight"][0] += 1
    tiny.write_checkpoint(retrained, "llama", tensors)
    for model, changes, cause in [
        (folder, {"seed": 4}, r"seed \(it was 3\)"),
        (folder, {"top_k": 9}, "top_k"),
        (folder, {"system": "Be brief."}, "system"),
        (folder, {"dtype": "float16"}, "dtype"),
        (retrained, {}, "model"),
    ]:
        with pytest.raises(ValueError, match=f"finished rows, but .* changed: {cause}.*--restart"):
            job(source, model, **changes)
    original = source.read_text()
    source.write_text(original.replace("0029", "0030"))
    with pytest.raises(ValueError, match="changed: input"):
        job(source, folder)
    source.write_text(original)

    summary = job(source, moved, enable_prefix_caching=False)
    assert 0 < summary.resumed < summary.rows == 30
    assert_finished(source, expected)


def test_other_params_are_told_apart_and_a_restart_discards(source, params, expected):
    with interrupted():
        job(source, jax.tree.map(lambda weight: 2 * weight, params))
    with pytest.raises(ValueError, match="changed: model"):
        job(source, params)
    assert job(source, params, restart=True).resumed == 0
    assert_finished(source, expected)


def test_params_whose_config_changed_do_not_resume(source, params, expected):
    with interrupted():
        job(source, params)
    edited = dataclasses.replace(params, config=dataclasses.replace(params.config, norm_eps=0.1))
    with pytest.raises(ValueError, match=r"changed: config\.norm_eps \(it was"):
        job(source, edited)
    assert job(source, params).resumed > 0
    assert_finished(source, expected)


def test_the_summary_accounts_for_every_line(tmp_path, llm):
    (source := tmp_path / "in.csv").write_text("Survey\nid,text\n=1,go\n\n2,\n")
    letter = llm.params.tokenizer.encode("a")[-1]
    options = {"column": "text", "max_tokens": 1, "allowed_token_ids": [letter]}
    summary = run_batch(source, llm, output=tmp_path / "out.csv", **options)
    assert (summary.answered, summary.failed, summary.skipped, summary.escaped) == (1, 1, 2, 1)
    assert "above the header: 2. Cells given a leading ' so as not" in str(summary)
    assert run_batch(source, llm, output=tmp_path / "out.xlsx", **options).escaped == 0
    assert pd.read_excel(tmp_path / "out.xlsx").id.tolist() == ["=1", "2"]


def test_the_checkpoints_cap_is_the_default(tmp_path, params):
    generation = dataclasses.replace(params.generation, sampling=(("max_tokens", 3),))
    body = {"messages": serving.user("go"), "prompt": "go"}
    given = [
        {"custom_id": url, "url": url, "body": {name: body[name], "ignore_eos": True}}
        for url, name in [("/v1/chat/completions", "messages"), ("/v1/completions", "prompt")]
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, given)))
    with tiny.engine(dataclasses.replace(params, generation=generation)) as llm:
        assert run_batch({"a": ["go"]}, llm, ignore_eos=True)["completion_tokens"] == [3]
        longer = run_batch({"a": ["go"]}, llm, ignore_eos=True, max_tokens=5)
        assert longer["completion_tokens"] == [5]
        assert run_batch(source, llm, output=tmp_path / "out.jsonl").completion_tokens == 6


def test_a_full_disk_loses_nothing(source, folder, expected, monkeypatch):
    save = journal.Journal._save

    def filling(self, answers):
        if len(self) > 5:  # SQLite then answers as it does for a full disk
            self._db.execute("PRAGMA max_page_count = 1")
            answers = [answer._replace(cells={"x": "x" * 9000}) for answer in answers]
        save(self, answers)

    with interrupted():
        job(source, folder)
    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "_save", filling)
        with pytest.raises(OSError, match=r"disk is full.*the same command resumes"):
            job(source, folder)
    source.with_name("out.jsonl.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*No row is lost"):
        job(source, folder)
    assert not source.with_name("out.jsonl").exists()
    assert job(source, folder).resumed == 30
    assert_finished(source, expected)


def test_an_error_has_a_line_of_its_own_below_the_bar(source, folder, monkeypatch, capsys):
    def failing(self, groups):
        next(groups), next(groups)  # the bar appears after the first
        raise OSError("The disk is full.")

    monkeypatch.setattr(journal.Journal, "keep", failing)
    command = ["batch", str(source), f"--model={folder}", f"--output={source.parent}/out.jsonl"]
    assert main([*command, *FLAGS]) == 1
    *_, bar, last = capsys.readouterr().err.splitlines()
    assert (bar[:9], last) == ("Answering", "atom-jax: The disk is full.")


def test_only_its_own_output_is_replaced_after_a_late_kill(source, folder, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "close", lambda self, delete: self._db.close())
        job(source, folder)
    ours = (output := source.with_name("out.jsonl")).read_bytes()
    output.write_text("another's")
    with pytest.raises(FileExistsError):
        job(source, folder)
    output.write_bytes(ours)
    assert job(source, folder).resumed == 30
    assert_finished(source, expected)


def test_a_progress_file_is_locked_and_a_strange_one_is_left_alone(source, folder):
    progress = source.with_name("out.jsonl.progress")
    other = journal.Journal(progress)
    with pytest.raises(OSError, match="Another job is using"):
        job(source, folder)
    other._db.execute("PRAGMA user_version = 2")
    other._db.close()
    with pytest.raises(ValueError, match="newer atom_jax"):
        job(source, folder)
    progress.write_text("my notes" * 99)
    with pytest.raises(OSError, match="is no progress file"):
        job(source, folder, restart=True)
    assert progress.read_text() == "my notes" * 99


@pytest.mark.parametrize("name", ["progress-v1", "progress-v1-params", "progress-v1-details"])
def test_a_progress_file_of_version_1_resumes(tmp_path, name):
    """The jobs were on a folder; on `Params`; and on `Params` whose config is recorded."""
    shutil.copy(tiny.REFERENCE / "progress-v1" / "in.jsonl", tmp_path)
    shutil.copy(tiny.REFERENCE / name / "out.jsonl.progress", tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "out.jsonl.progress")) as stored:
        kept = {
            row: json.loads(cells) for row, cells, *_ in stored.execute("SELECT * FROM answers")
        }
    model, options = tiny.REFERENCE / "saved-v1", {"skip_tokenizer_init": True}
    if name != "progress-v1":
        model, options = atom_jax.load(model, use_tqdm=False, **options), {}
    summary = job(tmp_path / "in.jsonl", model, detokenize=False, **options)
    assert 0 < len(kept) < 12
    assert (summary.resumed, summary.rows, summary.failed) == (len(kept), 12, 1)
    rows = lines(tmp_path / "out.jsonl")
    assert kept == {index: {name: rows[index][name] for name in kept[index]} for index in kept}


@pytest.mark.slow
def test_a_killed_process_resumes(source, folder, expected):
    """It is killed in a step that never ends, so its rows were saved without its help."""
    script = """
import os, signal, sys, time
from atom_jax.engine.core import Engine
from atom_jax.entrypoints.cli import main
step, steps = Engine.step, iter(range(25))
def counted(self):
    if next(steps, None) is None:
        time.sleep(3)
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self)
Engine.step = counted
main(sys.argv[1:])
"""
    command = ["batch", source, f"--model={folder}", f"--output={source.parent}/out.jsonl", *FLAGS]
    assert subprocess.run([sys.executable, "-c", script, *command]).returncode == -signal.SIGKILL
    assert 5 < job(source, folder).resumed < 30
    assert_finished(source, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output": "in.csv"}, "The output is the input"),
        ({"output": "out.xls"}, "must be a file that ends in .csv"),
        ({"output": "nowhere/out.csv"}, "Create it"),
        ({"output": None}, "need output="),
        ({"temprature": 0}, "nearest known one is 'temperature'"),
        ({"sheet": "a"}, "--sheet does not apply"),
        ({"ray_workers": 2}, "need --ray"),
        ({"json_schema": {"type": "sting"}}, "Every row: The schema or grammar does not compile"),
        ({"capture": {"mlp": 0}}, "no column for captures"),
        ({"logits_processors": [atom_jax.LogitsProcessor(max)]}, "cannot be resumed safely"),
    ],
)
def test_a_job_that_cannot_work_is_refused_and_leaves_nothing(
    source, folder, changes, message, monkeypatch
):
    monkeypatch.chdir(source.parent)
    with pytest.raises((ValueError, TypeError), match=message):
        job(source, folder, **changes)
    assert list(source.parent.iterdir()) == [source]


def test_an_openai_batch_is_answered_as_the_server_answers(tmp_path, params):
    chat, text = "/v1/chat/completions", "/v1/completions"
    common = {"model": "gpt-4o-mini", "temperature": 0, "max_tokens": 4}
    requests = [
        (chat, {"messages": serving.user("go"), "logprobs": True}),
        (text, {"prompt": ["go", "Rivers flow"], "n": 2}),
        (chat, {"messages": serving.user("x" * 600)}),
        ("/v1/embeddings", {"input": "go"}),
        (text, {"prompt": "go", "stream": True}),
    ]
    given = [
        {"custom_id": f"r{index}", "method": "POST", "url": url, "body": common | body}
        for index, (url, body) in enumerate(requests)
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, given)))
    summary = run_batch(source, params, output=tmp_path / "out.jsonl", **tiny.SIZES)
    assert (summary.rows, summary.failed, summary.truncated) == (5, 3, 2)
    found = lines(tmp_path / "out.jsonl")
    assert [line["custom_id"] for line in found] == ["r0", "r1", "r2", "r3", "r4"]
    assert {tuple(line) for line in found} == {("id", "custom_id", "response", "error")}
    assert [line["response"]["status_code"] for line in found] == [200, 200, 400, 400, 400]
    assert (found[0]["error"], found[2]["error"]["code"]) == (None, "context_length_exceeded")
    ours = [line["response"]["body"] for line in found]
    with serving.on_a_thread(params) as server:
        served = [server.call(url, common | body | {"model": "m"})[1] for url, body in requests[:2]]
    reply = ChatCompletion.model_validate(ours[0]).choices[0]
    assert reply.message.content == served[0]["choices"][0]["message"]["content"]
    assert len(reply.logprobs.content) == len(Completion.model_validate(ours[1]).choices) == 4
    assert ours[1]["choices"] == served[1]["choices"]


def test_the_actor_takes_each_of_rays_batch_formats(folder, expected):
    actor = atom_jax.BatchActor(folder, column="text", index_column="n", **tiny.SIZES | SEEDED)
    frame = pd.DataFrame({"text": TEXTS, "n": range(30)})
    arrays = {name: frame[name][20:].to_numpy() for name in frame}

    async def together():
        return await asyncio.gather(*map(actor, [frame[:10], pa.table(frame[10:20]), arrays]))

    first, second, third = asyncio.run(together())
    assert [*first.output, *second["output"].to_pylist(), *third["output"]] == expected
    with pytest.raises(ValueError, match="Pass index_column with seed"):
        atom_jax.BatchActor(folder, seed=0)
