"""The process that `launch` starts for each worker: `python -m cluster.worker RUN MEETING_FOLDER`."""

import logging
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from threading import Event, Thread

from cluster.launch import BAD_INPUT, STOPPED
from data_pipeline.errors import InputError
from data_pipeline.progress import show_notes
from data_pipeline.storage import replacing


def _watch_launcher(stop: Event) -> None:
    while os.read(0, 1):
        stop.set()
    os._exit(1)


def main(run: Path, meeting: Path) -> int:
    rank, stop = int(os.environ["LOCAL_RANK"]), Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    # This process is outside the terminal's foreground group, and still draws the progress bar.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    Thread(target=_watch_launcher, args=[stop], daemon=True).start()
    show_notes(logging.ERROR if rank else logging.INFO)
    try:
        from cluster.training import train_worker

        return 0 if train_worker(run, rank, meeting / "store", stop) else STOPPED
    except InputError as error:
        status, message = BAD_INPUT, str(error)
    except FloatingPointError as error:
        status, message = 1, f"{error} Try a lower --learning-rate. The best model saved so far, if any, stays."
    except OSError as error:
        status, message = 1, f"worker {rank} failed: {error}"
    except Exception:
        status, message = 1, f"worker {rank} failed:\n{traceback.format_exc().rstrip()}"
    with replacing(meeting / f"error-{time.time_ns()}-{rank}.{status}") as partial:
        partial.write_text(message, encoding="utf-8", errors="backslashreplace")
    return status


if __name__ == "__main__":
    status = main(Path(sys.argv[1]), Path(sys.argv[2]))
    # After a failure, an orderly exit could wait for ever on the connections to the other workers.
    sys.stderr.flush()
    os._exit(status)
