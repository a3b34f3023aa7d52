"""A cached curve of ours counts only for the code that made it."""

import shutil

from benchmarks import cache
from benchmarks.learning import OURS, STOCK, Run


def test_the_fingerprint_follows_the_code_and_not_its_comments(tmp_path):
    copy = shutil.copytree(cache.PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    learner = copy / "core" / "learner.py"
    for addition, is_same in (("# a remark\n", True), ("Learner.learn = print\n", False)):
        learner.write_text(learner.read_text(encoding="utf-8") + addition, encoding="utf-8")
        assert (cache.fingerprint.__wrapped__("SAC", copy) == cache.fingerprint("SAC")) == is_same
    assert all(list(cache.PACKAGE.glob(pattern)) for pattern in cache.LEARNING)


def test_a_change_to_ppo_leaves_other_curves_current(tmp_path):
    copy = shutil.copytree(cache.PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "algorithms" / "ppo.py").write_text("changed = True\n", encoding="utf-8")
    is_same = [cache.fingerprint.__wrapped__(name, copy) == cache.fingerprint(name) for name in ("PPO", "A2C", "SAC")]
    assert is_same == [False, True, True]


def test_the_torch_network_counts_only_for_images(tmp_path):
    copy = shutil.copytree(cache.PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "core" / "minibatch.py").write_text("changed = True\n", encoding="utf-8")
    assert cache.fingerprint("DQN", copy) == cache.fingerprint("DQN")
    assert cache.fingerprint("DQN", copy, has_images=True) != cache.fingerprint("DQN", has_images=True)


def test_a_stale_curve_of_ours_is_trained_again(tmp_path, monkeypatch):
    trained = []
    monkeypatch.setattr(cache, "FOLDER", tmp_path)
    monkeypatch.setattr(Run, "train", lambda run, seed: trained.append(run.library) or {"number": len(trained)})
    for made_by in ({"code": "a"}, {"code": "a"}, {"code": "b"}, {"code": "b", "torch": "9"}):
        monkeypatch.setattr(cache, "fingerprint", lambda _, has_images, made_by=made_by: made_by)
        results = [Run(library, "PPO", "CartPole-v1", 1).result(0) for library in (STOCK, OURS)]
    assert trained == [STOCK, OURS, OURS, OURS] and results == [{"number": 1}, {"number": 4}]
