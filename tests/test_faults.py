"""Interruptions, damaged files, copies, threads and processes."""

import copy
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_neural_td import NeuralTDCritic, Transitions
from sb3_neural_td.encoding.encoder import Encoder
from tests.envs import IMAGE, PLANE, assert_same_state, decay, decay_values, one_step, relative_error, small_critic

DATA = Transitions(**decay(250))
INPUTS = DATA.observations, DATA.actions
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def critic():
    critic = small_critic()
    critic.update(DATA)
    return critic


@pytest.fixture(params=["critic", "transitions"])
def saved(request, critic, tmp_path):
    """Something that has been saved, and its path."""
    thing = critic if request.param == "critic" else DATA
    thing.save(tmp_path / "file")
    return thing, tmp_path / "file"


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.learning
@pytest.mark.parametrize("options", [{}, {"depth": 2}])
def test_ctrl_c_in_a_long_fit_leaves_a_usable_critic(options, tmp_path):
    critic, ended = small_critic(max_updates=10**12, tolerance=0, **options), threading.Event()

    def press():
        while not ended.wait(0.01):
            if critic.learner.n_updates > (100_000 if options else 1_000_000):
                return signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    threading.Thread(target=press).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            critic.fit(DATA)
    finally:
        ended.set()
        signal.signal(signal.SIGINT, previous)
    assert relative_error(critic.predict(*INPUTS), decay_values(*INPUTS)) < 0.4
    critic.save(tmp_path / "critic.pt")
    assert NeuralTDCritic.load(tmp_path / "critic.pt").update(DATA).explained_variance > 0.3


@pytest.mark.parametrize("method", ["fit", "update"])
def test_ctrl_c_while_encoding_keeps_the_values(method, critic, monkeypatch):
    before, other = critic.predict(*INPUTS), one_step(100 + DATA.observations, 1000 + DATA.rewards, DATA.actions)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Encoder, "write", interrupt)
        getattr(critic, method)(other)
    np.testing.assert_array_equal(critic.predict(*INPUTS), before)
    critic.update(DATA)
    assert relative_error(critic.predict(*INPUTS), decay_values(*INPUTS)) < 0.4


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(saved, error, monkeypatch):
    def fail(_):
        raise error

    _, path = saved
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        saved[0].save(path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


@needs_fork
def test_a_killed_save_leaves_the_old_file(saved):
    thing, path = saved
    path.write_bytes(b"old")

    def save():
        os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)
        thing.save(path)

    child = multiprocessing.get_context("fork").Process(target=save)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and path.read_bytes() == b"old"
    assert sys.platform != "linux" or list(path.parent.iterdir()) == [path]


def test_without_unnamed_files_a_later_save_removes_an_abandoned_draft(saved, monkeypatch):
    thing, path = saved
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    abandoned, in_use = path.with_name(".saving-" + "a" * 16), path.with_name(".saving-" + "b" * 16)
    abandoned.touch()
    in_use.touch()
    os.utime(abandoned, (0, 0))
    path.write_bytes(b"old")
    thing.save(path)
    assert isinstance(type(thing).load(path), type(thing))
    assert set(path.parent.iterdir()) == {path, in_use}


@pytest.mark.parametrize("damage", ["empty", "half", "last bytes", "flipped", "text"])
def test_a_damaged_file_gets_a_clear_error(saved, damage):
    thing, path = saved
    whole = path.read_bytes()
    half = len(whole) // 2
    flipped = whole[:half] + bytes(byte ^ 1 for byte in whole[half : half + 400]) + whole[half + 400 :]
    path.write_bytes({"empty": b"", "half": whole[:half], "last bytes": whole[:-30], "flipped": flipped}.get(damage, b"a,b\n"))
    with pytest.raises(ValueError, match=r"file is not .* or it is damaged"):
        type(thing).load(path)


def test_foreign_and_missing_files(critic, tmp_path):
    critic.save(tmp_path / "critic")
    DATA.save(tmp_path / "transitions")
    th.save(critic.state_dict(), tmp_path / "state")
    for cls, name in ((NeuralTDCritic, "transitions"), (NeuralTDCritic, "state"), (Transitions, "critic")):
        with pytest.raises(ValueError, match=f"{name} is not"):
            cls.load(tmp_path / name)
        with pytest.raises(FileNotFoundError):
            cls.load(tmp_path / "missing")


def test_loading_runs_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    th.save({"format_version": Marker()}, tmp_path / "critic.pt")
    np.savez(tmp_path / "rows.npz", rewards=np.array([Marker()]))
    for cls, name in ((NeuralTDCritic, "critic.pt"), (Transitions, "rows.npz")):
        with pytest.raises(ValueError, match="is not"):
            cls.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_asks_for_an_upgrade(saved, monkeypatch):
    thing, path = saved
    monkeypatch.setattr(sys.modules[type(thing).__module__], "FORMAT_VERSION", 99)
    thing.save(path)
    with pytest.raises(ValueError, match=r"has format 99, .*upgrade sb3_neural_td"):
        type(thing).load(path)


def test_one_file_round_trips_in_a_new_process(critic, tmp_path):
    critic.save(tmp_path / "critic.pt")
    code = "import sb3_neural_td as n; print(n.NeuralTDCritic.load(r'%s').predict([0.3, -0.2], 1)[0])"
    run = subprocess.run(
        [sys.executable, "-c", code % (tmp_path / "critic.pt")], cwd=Path(__file__).parents[1], capture_output=True, check=True
    )
    assert float(run.stdout) == pytest.approx(critic.predict([0.3, -0.2], 1)[0], rel=1e-6)


def kinds_of_critic(kind):
    images = np.random.default_rng(0).integers(256, size=(64, *IMAGE.shape), dtype=np.uint8)
    data = one_step(images, images[:, 0, 0, 0], np.arange(64) % 2) if kind == "image" else DATA[:400]
    critic = small_critic(IMAGE if kind == "image" else PLANE, depth=1 + (kind == "deep"))
    critic.update(data)
    return critic, data


@pytest.mark.parametrize("kind", ["wide", "deep", "image"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda critic: pickle.loads(pickle.dumps(critic))], ids=["copy", "pickle"])
def test_a_copy_is_independent_and_goes_on_alike(clone, kind):
    critic, data = kinds_of_critic(kind)
    twin, before = clone(critic), critic.predict(data.observations, data.actions)
    twin.update(data[::-1])
    np.testing.assert_array_equal(critic.predict(data.observations, data.actions), before)
    critic.update(data[::-1])
    assert_same_state(critic, twin)


@pytest.mark.parametrize("kind", ["wide", "deep", "image"])
def test_threads_share_a_critic_to_predict_and_train_their_own(kind):
    critic, data = kinds_of_critic(kind)
    expected, twins = critic.predict(data.observations, data.actions), [copy.deepcopy(critic) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for shared in (copy.deepcopy(critic) for _ in range(15)):
            for values in pool.map(lambda each: each.predict(data.observations, data.actions), [shared] * 12):
                np.testing.assert_allclose(values, expected, rtol=1e-5)
        list(pool.map(lambda twin: twin.update(data), twins))
    critic.update(data)
    for twin in twins:
        th.testing.assert_close(twin.state_dict(), critic.state_dict())


def go_on(critic):
    critic.update(DATA)
    return critic.predict(*INPUTS)


class OwnCritic(NeuralTDCritic):
    pass


@needs_fork
@pytest.mark.parametrize("cls", [NeuralTDCritic, OwnCritic])
def test_forked_workers(critic, cls):
    critic.__class__ = cls
    with multiprocessing.get_context("fork").Pool(1) as pool:
        values = pool.apply_async(go_on, [critic]).get(timeout=120)
    np.testing.assert_array_equal(values, go_on(critic))  # which fails if the worker trained this critic's own tensors
