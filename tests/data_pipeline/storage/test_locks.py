"""A job that has lost its lease stops writing. The store is one in memory."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from data_pipeline.storage import locks
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.locations import LeaseLost, names_in, remove


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.01)
    folder = pytest.importorskip("upath").UPath(f"memory://{tmp_path.name}/run")
    write(folder / "model", "first")
    return folder


def write(path, text):
    with replacing(path) as partial:
        partial.write_text(text)


def take_over(folder):
    (folder / f"{locks.LOCK}-2").write_bytes(b"of the other job")


def test_a_holder_that_is_waiting_is_interrupted_and_can_neither_write_nor_remove(folder):
    handler = signal.getsignal(locks.INTERRUPT)
    with pytest.raises(LeaseLost, match="taken over"), locks.holding(folder):
        with pytest.raises(LeaseLost):
            take_over(folder)
            time.sleep(60)
        with pytest.raises(LeaseLost):
            write(folder / "model", "second")
        with pytest.raises(LeaseLost):
            remove(folder / "model")
        write(folder.parent / "run-2" / "model", "elsewhere")
    assert (folder / "model").read_text() == "first"
    assert f"{locks.LOCK}-2" in names_in(folder)
    assert signal.getsignal(locks.INTERRUPT) == handler


def test_a_holder_on_another_thread_is_stopped_at_a_write(folder):
    def keep_writing():
        with locks.holding(folder):
            take_over(folder)
            for _ in range(3000):
                write(folder / "model", "again")
                time.sleep(0.01)
            pytest.fail("the writes went on")

    with ThreadPoolExecutor(1) as pool, pytest.raises(LeaseLost):
        pool.submit(keep_writing).result()


def test_losing_the_lease_of_an_enclosing_folder_interrupts_the_holder_of_both(folder):
    with pytest.raises(LeaseLost, match="run'"), locks.holding(folder), locks.holding(folder / "trial"):
        take_over(folder)
        time.sleep(60)
        pytest.fail("the holder was not interrupted")
