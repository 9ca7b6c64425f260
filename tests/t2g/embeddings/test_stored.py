"""A sharded table's layout, its files, and the window through which a network reads it."""

import numpy as np
import pytest
import torch

from data_pipeline.errors import InputError
from t2g.embeddings import on_disk as stored
from t2g.embeddings.on_disk import StoredTable, write_share
from t2g.embeddings.store import Ownership
from t2g.model.embedding import Window
from t2g.numerics import on_grid


def written(table, workers, run):
    ownership = Ownership(len(table), workers)
    files = []
    for rank in range(workers):
        share = torch.zeros(ownership.share(rank), *table.shape[1:])
        for rows in ownership.owned_by(rank):
            share[ownership.places(rows)] = table[rows]
        files.append(write_share(run, "table", rank, share))
    return StoredTable(run, {"shape": table.shape, "files": files})


@pytest.mark.parametrize(("rows", "workers"), [(5, 2), (1024, 3), (1025, 7), (600_001, 2), (70_000, 48)])
def test_every_row_has_one_owner_and_a_place_of_its_own(rows, workers):
    ownership = Ownership(rows, workers)
    owned = [torch.cat(list(ownership.owned_by(rank))) for rank in range(workers)]
    assert torch.equal(torch.cat(owned).sort().values, torch.arange(rows))
    for rank, own in enumerate(owned):
        places = ownership.places(own)
        assert (ownership.owners(own) == rank).all() and (places.diff() > 0).all()
        assert places.max() < ownership.share(rank) <= 1.05 * rows / workers + 1024


@pytest.mark.parametrize("shape", [(5000,), (5000, 3)])
def test_any_rows_are_read_back_across_files_and_stretches(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(stored, "MAPPED_BYTES", 48)
    random = torch.Generator().manual_seed(0)
    table = torch.randn(shape, generator=random)
    on_disk = written(table, 3, tmp_path)
    on_disk.open_and_verify()
    for count in (0, 1, 7000):
        rows = torch.randint(len(table), (count,), generator=random)
        assert torch.equal(on_disk[rows], table[rows])
    assert torch.equal(on_disk.whole(), table)


def test_a_changed_or_missing_file_is_named(tmp_path):
    on_disk = written(torch.ones(3000, 2), 2, tmp_path)
    path = tmp_path / on_disk.files[1]["file"]
    path.write_bytes(b"x" + path.read_bytes()[1:])
    with pytest.raises(InputError, match=f"{path.name} is cut off or changed"):
        on_disk.open_and_verify()
    path.unlink()
    with pytest.raises(InputError, match=f"{path.name} is missing"):
        on_disk.open_and_verify()


@pytest.mark.parametrize("seed", range(5))
def test_a_filled_window_gives_each_code_the_row_of_the_whole_table(seed):
    random = np.random.default_rng(seed)
    sizes = np.array([3, 500, 40, 2000])
    node_of = np.array([0, 1, 2, 3, 1, 1, 3])
    starts = np.cumsum([0, *sizes])
    window = Window(starts, node_of, np.r_[2, random.choice(starts[-1], 300)], capacity=32)
    lengths = window.split(70, ranges=4)
    assert lengths == [32, 32, 6, 0]

    codes = torch.from_numpy(random.integers(sizes[node_of], size=(70, len(node_of)))).int()
    rows, places = window.locate(codes, lengths)
    parts = (codes, window.own_codes(codes, places), rows, places)
    for own, local, wanted, slots in zip(*(each.split(lengths) for each in parts), strict=True):
        held = torch.full((window.starts[-1],), -1, dtype=torch.int32)
        held[window.resident_places] = window.resident
        held[slots[wanted >= 0]] = wanted[wanted >= 0]
        assert (held[local + torch.from_numpy(window.starts[node_of])].numpy() == own.numpy() + starts[node_of]).all()
        assert torch.equal(local[own < 2], own[own < 2]) and (local.numpy() < np.diff(window.starts)[node_of]).all()


def test_sums_on_the_grid_are_the_same_in_any_order():
    random = torch.Generator().manual_seed(0)
    terms = torch.randn(100_000, generator=random) * 10 ** (-9 * torch.rand(100_000, generator=random))
    orders = [torch.randperm(len(terms), generator=random) for _ in range(5)]
    assert len({float(terms.double()[order].cumsum(0)[-1]) for order in orders}) > 1
    assert len({float(on_grid(terms).double()[order].cumsum(0)[-1]) for order in orders}) == 1
