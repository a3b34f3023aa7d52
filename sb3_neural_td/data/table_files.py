"""Tables of any origin, as named columns whose rows can be pointed to."""

import csv
import io
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from sb3_neural_td.encoding.arrays import Tree
from sb3_neural_td.extras import naming_extras
from sb3_neural_td.storage.files import reading

if TYPE_CHECKING:
    from pandas import DataFrame

SEPARATORS = ",;\t| "
#: The header is looked for in so many lines
MOST_TITLE_LINES = 50
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")


def plain(name: object) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(name)).casefold()


@dataclass(frozen=True)
class Table:
    """
    :param labels: What the user calls each row; by default its place
    :param unit: The word for a row
    """

    columns: Mapping[str, Tree]
    labels: np.ndarray | None = None
    unit: str = "row"

    def refuse(self, column: str, row: int, problem: str) -> NoReturn:
        label = row if self.labels is None else self.labels[row]
        raise ValueError(f"Column {column!r}, {self.unit} {label}: {problem}")


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in (*TEXT_SUFFIXES, *_BINARY_READERS)


def open_table(source: object, reward_names: Collection[str]) -> Table:
    """:param reward_names: The header of a text file is the first line with one of these"""
    if isinstance(source, Mapping):
        return Table({str(name): column for name, column in source.items()})
    if hasattr(type(source), "iloc") and hasattr(source, "columns"):
        return _from_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"table must be a pandas DataFrame, a dict of columns or a file, got {type(source).__name__}")
    path = Path(source)
    if path.suffix.lower() in _BINARY_READERS:
        return _BINARY_READERS[path.suffix.lower()](path)
    return _read_text(path, reward_names)


def _from_frame(frame: "DataFrame") -> Table:
    frame = frame.dropna(how="all")
    columns = {str(name): frame.index.get_level_values(name).to_numpy() for name in frame.index.names if name is not None}
    if frame.columns.has_duplicates:
        raise ValueError(f"The table has two columns named {frame.columns[frame.columns.duplicated()][0]!r}")
    columns |= {str(name): column.to_numpy() for name, column in frame.items()}
    return Table(columns, frame.index.to_numpy())


def _read_text(path: Path, reward_names: Collection[str]) -> Table:
    with naming_extras():
        import pandas as pd
    with reading(path, "text in UTF-8") as file, io.TextIOWrapper(file, encoding="utf-8-sig") as decoded:
        text = decoded.read()
    lines = text.split("\n", MOST_TITLE_LINES)
    n_titles, separator = _find_header(lines[:MOST_TITLE_LINES], reward_names, path)
    try:
        cells = pd.read_csv(
            io.StringIO("\n" * n_titles + "\n".join(lines[n_titles:])),
            sep=separator,
            skiprows=n_titles,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).to_numpy()
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} has a line that does not fit its header: {str(error).strip()}") from error
    header = [name.strip() for name in cells[0]]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]!r}")
    rows = np.flatnonzero((cells != "").any(1) & (cells != cells[0]).any(1))  # joined files repeat their header
    return Table({name: cells[rows, place] for place, name in enumerate(header) if name}, rows + n_titles + 1, "line")


def _find_header(lines: list[str], reward_names: Collection[str], path: Path) -> tuple[int, str]:
    """The number of lines above the header, and the separator. A title may mention the reward too, but has fewer cells."""
    wanted = set(map(plain, reward_names))
    for separators in (SEPARATORS[:-1], SEPARATORS[-1]):
        found = []
        for place, line in enumerate(lines):
            for separator in separators:
                names = [plain(name) for name in next(csv.reader([line], delimiter=separator), []) if name.strip()]
                if len(names) > 1 and wanted.intersection(names):
                    found.append((-len(names), place, separator))
        if found:
            return min(found)[1:]
    raise ValueError(f"{path} has no header with a column named {' or '.join(map(repr, reward_names))}")


def _read_parquet(path: Path) -> Table:
    with naming_extras():
        import pandas as pd
        import pyarrow  # noqa: F401
    with reading(path, "a Parquet file") as file:
        frame = pd.read_parquet(file)
    return _from_frame(frame)


def _read_npz(path: Path) -> Table:
    with reading(path, "an .npz file of arrays") as file, np.load(file) as stored:
        return Table(dict(stored))


def _read_hdf5(path: Path) -> Table:
    """Groups, such as D4RL's ``infos``, are left out."""
    with naming_extras():
        import h5py
    with reading(path, "an HDF5 file") as file, h5py.File(file) as stored:
        arrays = {name: item[()] for name, item in stored.items() if isinstance(item, h5py.Dataset)}
        return Table(_join_episodes(arrays) if "num_episodes" in arrays else arrays)


def _join_episodes(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """d3rlpy 2 saves each episode's arrays under its number, with one flag for its end."""
    numbers = range(int(arrays["num_episodes"]))
    names = ("observations", "actions", "rewards")
    columns = {name: np.concatenate([arrays[f"{name}_{number}"] for number in numbers]) for name in names}
    lengths = [len(arrays[f"rewards_{number}"]) for number in numbers]
    terminated = np.zeros(sum(lengths), bool)
    terminated[np.cumsum(lengths) - 1] = [arrays[f"terminated_{number}"] for number in numbers]
    return columns | {"terminated": terminated, "episode": np.repeat(numbers, lengths)}


_BINARY_READERS = {".parquet": _read_parquet, ".pq": _read_parquet, ".npz": _read_npz, ".h5": _read_hdf5, ".hdf5": _read_hdf5}
