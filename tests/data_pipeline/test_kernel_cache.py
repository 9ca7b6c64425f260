import os
import subprocess
import sys

import pytest

KERNEL = """
import sys, time
from pathlib import Path
from numba.core.caching import IndexDataCacheFile
from data_pipeline.kernel_cache import cached_kernel

@cached_kernel()
def double(x):
    return x + x

def race(own, other):
    '''Both processes read the index before either writes it, unless a lock keeps one out.'''
    save_index = IndexDataCacheFile._save_index

    def slowly(self, overloads):
        Path(own).touch()
        deadline = time.monotonic() + 2
        while not Path(other).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        save_index(self, overloads)

    IndexDataCacheFile._save_index = slowly
"""


def test_processes_that_compile_two_signatures_at_once_keep_both(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    (tmp_path / "doubling.py").write_text(KERNEL)
    calls = ["race('a', 'b'); double(1)", "race('b', 'a'); double(0.5)"]
    processes = [
        subprocess.Popen([sys.executable, "-c", f"from doubling import *; {call}"], cwd=tmp_path) for call in calls
    ]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert len(list(tmp_path.glob("__pycache__/*.nbc"))) == 2


def test_of_processes_that_need_one_kernel_at_once_only_one_compiles_it(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    (tmp_path / "doubling.py").write_text(KERNEL)
    code = "from doubling import *; race(sys.argv[1], 'never'); double(1); print(len(double.stats.cache_misses))"
    processes = [
        subprocess.Popen([sys.executable, "-c", code, name], cwd=tmp_path, stdout=subprocess.PIPE) for name in "ab"
    ]
    assert sorted(int(process.communicate(timeout=120)[0]) for process in processes) == [0, 1]


@pytest.mark.parametrize(("mode", "cached"), [(0o700, 1), (0o777, 0)])
def test_with_nowhere_to_write_a_kernel_is_cached_in_a_temporary_folder_if_that_is_private(tmp_path, mode, cached):
    (tmp_path / "doubling.py").write_text(KERNEL)
    (tmp_path / "__pycache__").touch()  # which stops root too, as a permission would not
    (folder := tmp_path / f"t2g-kernels-{os.getuid()}").mkdir()
    folder.chmod(mode)
    places = {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": "", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", "from doubling import *; print(double(2))"]
    assert subprocess.check_output(command, cwd=tmp_path, env=os.environ | places) == b"4\n"
    assert len(list(folder.rglob("*.nbc"))) == cached
