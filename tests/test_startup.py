"""The process around an engine: its compile caches, JAX's settings, and forks."""

import asyncio
import multiprocessing
import os
import pickle
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
import tiny
from jaxlib import xla_client

import atom_jax
from atom_jax import startup
from atom_jax.runner import store
from atom_jax.startup import compile_cache


@pytest.fixture
def settings(monkeypatch, tmp_path):
    """JAX's settings as the cache's set-up sees them, apart from this process's real ones."""
    values = jax.config.values | {
        "jax_compilation_cache_dir": None,
        "jax_enable_compilation_cache": True,
    }
    config = types.SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(compile_cache, "jax", types.SimpleNamespace(config=config))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return values


def enable():
    compile_cache.enable_compile_cache.__wrapped__()


def write_files(folder, names):
    """Of 100 bytes each, the first being the least recently used."""
    folder.mkdir(mode=0o755, exist_ok=True)
    for age, name in enumerate(names, 1):
        (folder / name).write_bytes(bytes(100))
        (folder / name).chmod(0o644)
        os.utime(folder / name, (age, age))


def test_a_new_cache_is_private_whatever_the_umask(settings, tmp_path):
    before = os.umask(0)
    try:
        enable()
    finally:
        os.umask(before)
    assert settings["jax_enable_compilation_cache"]
    assert settings["jax_compilation_cache_dir"] == str(tmp_path / "atom_jax" / "xla")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700}


@pytest.mark.parametrize("named", [None, "atom_jax/xla", "link"])
@pytest.mark.parametrize(
    ("opened", "mode", "is_used"),
    [
        ("atom_jax/xla", 0o755, True),
        ("atom_jax/xla", 0o777, False),
        ("atom_jax/xla", 0o1777, False),
        ("atom_jax", 0o777, False),
        ("atom_jax", 0o1777, True),
    ],
)
def test_a_cache_that_others_can_write_to_is_turned_off(
    settings, tmp_path, caplog, named, opened, mode, is_used
):
    enable()
    (tmp_path / "link").symlink_to(tmp_path / "atom_jax" / "xla")
    settings["jax_compilation_cache_dir"] = named and str(tmp_path / named)
    (tmp_path / opened).chmod(mode)
    enable()
    assert settings["jax_enable_compilation_cache"] == is_used
    assert (f"other users can write to {tmp_path / opened}." in caplog.text) != is_used


@pytest.mark.parametrize("limit", [{"MOST_BYTES": 250}, {"MOST_ENTRIES": 2}], ids=str)
def test_the_oldest_entries_and_those_open_to_others_are_deleted(
    settings, tmp_path, monkeypatch, limit
):
    folder = tmp_path / "named"
    write_files(folder, ["notes.txt", "z-cache", "a-cache", "m-cache", "open-cache"])
    (folder / "open-cache").chmod(0o666)
    settings["jax_compilation_cache_dir"] = str(folder)
    monkeypatch.setattr(compile_cache, *limit, *limit.values())
    enable()
    assert sorted(os.listdir(folder)) == ["a-cache", "m-cache", "notes.txt"]


@pytest.mark.parametrize("opened", [None, "cache", "cache/programs", "cache/programs/a.pickle"])
def test_stored_programs_that_others_can_write_to_are_not_unpickled(tmp_path, opened):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    path = tmp_path / "cache" / "programs" / "a.pickle"
    store.write(path, {})
    path.write_bytes(pickle.dumps(Marker()))
    if opened:
        (tmp_path / opened).chmod(0o777)
    with ThreadPoolExecutor(1) as threads:
        store.read(path, jax.devices()[0], threads)
    assert (tmp_path / "unpickled").exists() == (opened is None)


def test_stored_programs_have_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 150)
    write_files(tmp_path, ["old.pickle", "recent.pickle"])
    store.write(tmp_path / "new.pickle", {})
    assert sorted(os.listdir(tmp_path)) == ["new.pickle", "recent.pickle"]


@pytest.mark.parametrize(("before", "after"), [(1.0, 0), (5.0, 5.0)])
def test_a_cache_threshold_set_in_code_stands(settings, monkeypatch, before, after):
    name = "jax_persistent_cache_min_compile_time_secs"
    monkeypatch.delenv(name.upper(), raising=False)
    settings[name] = before
    startup.cache_quick_compilations()
    assert settings[name] == after
    settings[name] = 1.0
    enable()
    assert settings[name] == 1.0


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
@pytest.mark.parametrize("then", [startup.take_over_memory_management, startup.before_using_jax])
def test_a_memory_fraction_set_after_the_import_is_the_one_that_jax_reads(monkeypatch, name, then):
    monkeypatch.setattr(os, "environ", {})
    startup.take_over_memory_management()
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.96
    os.environ[name] = ".5"
    then()
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.5


@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_in_a_forked_child_raise_and_the_parent_goes_on(params, llm):
    engine = atom_jax.AsyncLLMEngine(params, **tiny.SIZES)
    expected = tiny.ids(tiny.run(llm, [5, 6]))
    calls = [
        lambda: atom_jax.generate(params, [5, 6]),
        lambda: tiny.engine(params),
        lambda: tiny.run(llm, [5, 6]),
        lambda: llm.add_request("a", [5, 6]),
        lambda: llm.update_params(params),
        llm.step,
        lambda: asyncio.run(anext(engine.generate([5, 6]))),
        lambda: asyncio.run(engine.abort("a")),
    ]

    def in_child():
        for call in calls:
            with pytest.raises(RuntimeError, match=r"forked.*'spawn'"):
                call()
        assert llm.get_tokenizer() is params.tokenizer
        llm.close()
        engine.shutdown()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(60)
    child.kill()
    engine.shutdown()
    assert child.exitcode == 0
    assert tiny.ids(tiny.run(llm, [5, 6])) == expected


@pytest.mark.slow
def test_a_child_forked_before_jax_started_can_generate(folder):
    script = f"""
import os, atom_jax
if os.fork() == 0:
    params = atom_jax.load({str(folder)!r}, skip_tokenizer_init=True)
    (output,) = atom_jax.generate(params, [5], max_tokens=2, ignore_eos=True)
    print(len(output["token_ids"]))
else:
    os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=200).split() == [b"2"]
