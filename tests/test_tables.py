"""``Transitions.from_table``, and the layouts of D4RL and d3rlpy."""

import h5py
import numpy as np
import pandas as pd
import pytest

from sb3_neural_td import Transitions
from sb3_neural_td.data.logs import read_logs
from sb3_neural_td.evaluation.starts import find_starts

#: Two interleaved episodes. "a" terminates, and "b" is cut short, so its last row only shows an s'.
TEXT = """episode,step,x,y,action,reward,terminated
a,0,1.5,0.25,0,0.5,False
b,0,10.5,0.25,1,1000.5,False
a,1,2.5,0.5,1,2,False
b,1,11.5,0.5,0,-3,False
a,2,3.5,0.75,1,4,True
b,2,12.5,0.75,0,5,False
"""
EXPECTED = {
    "observations": [[1.5, 0.25], [2.5, 0.5], [3.5, 0.75], [10.5, 0.25], [11.5, 0.5]],
    "next_observations": [[2.5, 0.5], [3.5, 0.75], [3.5, 0.75], [11.5, 0.5], [12.5, 0.75]],
    "actions": [0, 1, 1, 1, 0],
    "rewards": [0.5, 2, 4, 1000.5, -3],
    "terminated": [False, False, True, False, False],
    "truncated": [False, False, False, False, True],
    "successors": [1, 2, -1, 4, -1],
}
LAYOUT = {
    "observations": np.array([*EXPECTED["observations"], [12.5, 0.75]], np.float32),
    "actions": np.array([[0], [1], [1], [1], [0], [0]]),
    "rewards": np.array([[0.5], [2], [4], [1000.5], [-3], [5]]),
    "terminals": np.array([0, 0, 1, 0, 0, 0.0]),
}


def columns_of(data):
    return {name: getattr(data, name).tolist() for name in EXPECTED}


@pytest.fixture
def read_text(tmp_path):
    def read(text, encoding="utf-8", **named):
        (tmp_path / "logs.csv").write_bytes(text.encode(encoding))
        return Transitions.from_table(tmp_path / "logs.csv", **{"observations": ["x", "y"], **named})

    return read


@pytest.fixture
def frame(read_text, tmp_path):
    read_text(TEXT)
    return pd.read_csv(tmp_path / "logs.csv")


GERMAN = TEXT.replace(",", ";").replace("1000.5", "1 000.5").replace(".", ",").replace(" ", ".")
SAVED = {
    "plain": TEXT,
    "windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "tabs": TEXT.replace(",", "\t"),
    "spaces": TEXT.replace(",", " , "),
    "capitals": TEXT.upper(),
    "yes and no": TEXT.replace("True", "yes").replace("False", "No"),
    "only true is marked": TEXT.replace("False", ""),
    "german": GERMAN.replace("True", "WAHR").replace("False", "FALSCH"),
    "thousands": TEXT.replace("1000.5", '"1,000.5"'),
    "title": "Reward, by step\n\n" + TEXT,
    "empty rows": TEXT.replace("a,1", "\n,,,,,,\na,1") + "\n\n",
    "no last reward": TEXT.replace("0,5,False", ",,False"),
    "dates": TEXT.replace("a,0", "a,30.01.2024").replace("b,0", "b,30.01.2024").replace("a,1,", "a,31.01.2024,")
    .replace("b,1,", "b,31.01.2024,").replace("a,2,", "a,01.02.2024,").replace("b,2,", "b,01.02.2024,"),
}  # fmt: skip


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_rows(form, read_text):
    data = read_text(SAVED[form])
    assert columns_of(data) == EXPECTED and data.actions.dtype.kind == "i"


def test_frames_dicts_and_parquet_give_the_same_rows(frame, tmp_path):
    renamed = frame.rename(columns={"episode": "Shop", "step": "Day", "reward": "Net profit"})
    named = {"observations": ["x", "y"], "rewards": "net_profit", "episodes": "shop", "time": "Day"}
    renamed.to_parquet(tmp_path / "logs.parquet")
    unordered = renamed.iloc[[4, 5, 0, 3, 1, 2]]
    for table in (renamed, renamed.to_dict("list"), tmp_path / "logs.parquet", unordered, renamed.set_index(["Shop", "Day"])):
        assert columns_of(Transitions.from_table(table, **named)) == EXPECTED
    vectors = frame.assign(obs=frame[["x", "y"]].to_numpy().tolist())
    vectors.to_csv(tmp_path / "vectors.csv")
    for table in (vectors, tmp_path / "vectors.csv", frame.rename(columns={"x": "obs_9", "y": "obs_10"})):
        assert columns_of(read_logs(table).transitions) == EXPECTED
    split = Transitions.from_table(frame, observations={"place": "x", "both": ["x", "y"]}).observations
    assert split["both"].tolist() == EXPECTED["observations"] and split["place"].shape == (5,)


def test_the_layouts_of_d4rl_and_d3rlpy(tmp_path):
    d4rl = LAYOUT | {"timeouts": np.arange(6) == 5}
    np.savez(tmp_path / "d4rl.npz", **d4rl)
    episodes = {"num_episodes": 2, "terminated_0": True, "terminated_1": False}
    for number, rows in enumerate((np.s_[:3], np.s_[3:])):
        episodes |= {f"{name}_{number}": LAYOUT[name][rows] for name in ("observations", "actions", "rewards")}
    files = {
        "d4rl.hdf5": d4rl | {"infos/qpos": np.zeros(6)},
        "d3rlpy_1.h5": LAYOUT | {"episode_terminals": np.arange(6) % 3 == 2, "discrete_action": True},
        "d3rlpy_2.h5": episodes,
    }
    for name, arrays in files.items():
        with h5py.File(tmp_path / name, "w") as file:
            file.update(arrays)
    for source in (d4rl, tmp_path / "d4rl.npz", *(tmp_path / name for name in files)):
        assert columns_of(read_logs(source).transitions) == EXPECTED


def test_missing_steps_make_neither_a_transition_nor_a_start():
    """x is 100 times the episode plus the step. Episode 1 lacks step 2, and episode 2 its first step."""
    x = np.setdiff1d(100 * np.arange(4)[:, None] + np.arange(6), [102, 200])
    table = {
        "episode": x // 100,
        "step": x % 100,
        "obs": x + 0.5,
        "action": 0 * x,
        "reward": 0 * x,
        "terminated": x % 100 == 5,
    }
    for columns in (table, table | {"next_obs": x + 1.5}):
        data = Transitions.from_table(columns)
        assert (data.next_observations == data.observations + 1)[~data.terminated].all()
        assert data.observations[find_starts(data, False).rows].tolist() == [0.5, 100.5, 300.5]


def test_a_date_is_missing_only_if_other_episodes_have_it():
    """No shop opens at the weekend. Shop 1 lacks a Tuesday, and shop 2 opens two days late."""
    x = np.setdiff1d(100 * np.arange(3)[:, None] + np.arange(8), [103, 200, 201])
    days = pd.bdate_range("2024-02-01", periods=8)[x % 100]
    data = Transitions.from_table({"episode": x // 100, "time": days, "obs": x + 0.5, "action": 0 * x, "reward": 0 * x})
    assert (data.next_observations == data.observations + 1).all() and len(data) == 7 + 5 + 5
    assert data.observations[find_starts(data, False).rows].tolist() == [0.5, 100.5, 202.5]


def test_a_csv_file_is_closed(read_text, recwarn):
    assert columns_of(read_text(TEXT)) == EXPECTED and not [each for each in recwarn if each.category is ResourceWarning]


def test_done_is_a_termination_only_where_no_time_limit_is_marked(frame):
    table = frame.rename(columns={"terminated": "done"})
    with pytest.raises(ValueError, match="'done' could mark terminations or time limits"):
        Transitions.from_table(table, observations="x")
    table.loc[5, "done"] = True
    assert columns_of(Transitions.from_table(table.assign(timeout=table.index == 5), observations=["x", "y"])) == EXPECTED


def test_episodes_that_end_for_no_stated_reason_are_refused():
    table = {"episode": [0, 0, 1, 1, 1, 2, 2], "obs": np.arange(7.0), "action": [0] * 7, "reward": [1] * 7}
    with pytest.raises(ValueError, match="differ in length"):
        Transitions.from_table(table)
    assert Transitions.from_table(table | {"terminated": [False] * 7}).truncated.sum() == 3


MISTAKES = {
    "'reward', line 4: 'two' is neither": TEXT.replace("1,2,False", "1,two,False"),
    "'y', line 5: a number is missing": TEXT.replace("11.5,0.5", "11.5,"),
    "'terminated', line 8: a flag must": "Title\n\n" + TEXT.replace("True", "2"),
    "'episode', line 3: the episode's id is missing": TEXT.replace("b,0", ",0"),
    "'step', line 6: the time 1.0 comes twice": TEXT.replace("a,2", "a,1"),
    "'x', line 2: '1,500' could be 1500 or 1.5": "x;y;action;reward\n1,500;0;0;0\n2;0;0;0\n",
    "'step', line 2: '01/02/2024' could have the day": "step,x,y,action,reward\n01/02/2024,0,0,0,0\n02/01/2024,0,0,0,0\n",
    "observations names 'y', which is not among": TEXT.replace(",y,", ",z,"),
    "two columns named 'x'": TEXT.replace(",y,", ",x,"),
    "no header with a column named 'rewards' or 'reward'": TEXT.replace("reward", "profit"),
    "line 4, saw 8": TEXT.replace("2.5,0.5", "2,5,0.5"),
    "no rows": TEXT.splitlines()[0],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_its_column_and_line(message, read_text):
    with pytest.raises(ValueError, match=message):
        read_text(MISTAKES[message])


def test_mistakes_in_other_tables(frame, read_text):
    with pytest.raises(ValueError, match="UTF-8"):
        read_text(TEXT, "utf-16")
    frame.loc[2, "x"] = np.nan
    with pytest.raises(ValueError, match="Column 'x', row 12: a number is missing"):
        Transitions.from_table(frame.set_axis(frame.index + 10), observations="x")
    with pytest.raises(ValueError, match="Column 'actions' has 5 rows"):
        Transitions.from_table(LAYOUT | {"actions": np.zeros(5)})


@pytest.mark.parametrize(
    "days", [np.arange(8), pd.date_range("2024-01-29", periods=8), [f"2024-02-0{i}" for i in range(1, 9)]]
)
def test_shuffled_rows_with_an_unnamed_clock_are_refused(days):
    table = pd.DataFrame({"episode": np.repeat([0, 1, 2], 8), "day": np.tile(days, 3), "note": "text", "obs": np.arange(24.0)})
    table = table.assign(action=0, reward=1.0, demand=np.random.default_rng(0).poisson(4, 24))
    ordered, shuffled = Transitions.from_table(table), table.sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="'day' seems to count the steps"):
        Transitions.from_table(shuffled)
    for data in (ordered, Transitions.from_table(shuffled, time="day")):
        assert len(data) == 21 and (data.next_observations == data.observations + 1).all()
