"""All that a program can rely on, as lines of text: public names with their arguments, flags, and JSON keys.

At a release, `python -m tests.releases.surface > tests/releases/COMMIT.txt` adds its list.
"""

import inspect
import io
import json
import re
import shutil
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from cluster.cli import main

PACKAGES = ("cluster", "data_pipeline", "fhim", "t2g")
STORED = Path(__file__).parents[1] / "stored"


def _arguments(name, function):
    """A default is part of the promise, and so is the position of an argument that may be given by it."""
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
        shown = getattr(parameter.default, "__name__", repr(parameter.default))
        default = "" if parameter.default is parameter.empty else f" = {shown}"
        yield f"{name}({place}: {parameter.name}{default})"


def _members(name, kind):
    for ancestor in kind.__mro__:
        if ancestor.__module__.partition(".")[0] in PACKAGES:
            for member in vars(ancestor):
                found = inspect.getattr_static(kind, member)
                if not member.startswith("_") and not member.endswith("_request"):  # scikit-learn writes those
                    full_name = f"{name}.{member}"
                    yield from _arguments(full_name, found) if inspect.isfunction(found) else [full_name]


def _fitted_attributes(name, kind):
    features = np.random.default_rng(0).normal(size=(40, 4))
    estimator = kind()
    quick = {"max_steps": 1, "cv": 2, "device": "cpu"}
    estimator.set_params(**{key: value for key, value in quick.items() if key in estimator.get_params()})
    estimator.fit(features, (features[:, 0] > 0).astype(int))
    return [f"{name}.{attribute}" for attribute in vars(estimator) if re.fullmatch(r"[a-z]\w*_", attribute)]


def python_names():
    for package in map(import_module, PACKAGES):
        for own_name in package.__all__:
            name = f"{package.__name__}.{own_name}"
            found = getattr(package, own_name)
            if inspect.isclass(found) and issubclass(found, Exception):
                yield name
                continue
            yield from _arguments(name, found)
            if inspect.isclass(found):
                yield from _members(name, found)
            if hasattr(found, "fit"):
                yield from _fitted_attributes(name, found)


def _printed(*arguments):
    with redirect_stdout(io.StringIO()) as out, suppress(SystemExit):
        assert main(list(map(str, arguments))) == 0, arguments
    return out.getvalue()


def flags():
    """With the choices of each, as `--help` has them."""
    for command in re.findall(r"^    (\w+) ", _printed("--help"), re.MULTILINE):
        for line in re.findall(r"^  (--\S+(?: \S+)?)", _printed(command, "--help"), re.MULTILINE):
            name, _, rest = line.partition(" ")
            if name.endswith(","):
                yield from (f"t2g {command} {each}" for each in (name[:-1], rest))
            elif "|" in rest:
                yield from (f"t2g {command} {name} {choice}" for choice in rest.split("|"))
            else:
                yield f"t2g {command} {name}" + " 1" * bool(rest)


def _keys(value, path):
    yield path
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _keys(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from _keys(inner, path)


def json_keys(scratch):
    """Of each command on each family of models. A sweep prints what `status` does for its folder."""

    def keys(label, *arguments):
        return _keys(json.loads(_printed(*arguments, "--json")), f"json {label} {arguments[0]}: ")

    yield from keys("table", "generate", "clicks", "--rows", 10, "--out", scratch / "clicks.csv")
    yield from keys("table", "prepare", STORED / "v1/table.csv", "--target", "bought", "--out", scratch / "table")
    yield from keys("sweep", "status", STORED / "sweep-v1")
    for label in ("v1", "group-fhim-v1", "items-v1"):
        run = shutil.copytree(STORED / label / "run", scratch / label)
        rows = ["--top", 1] if label == "items-v1" else [STORED / label / "table.csv"]
        yield from keys(label, "status", run)
        yield from keys(label, "resume", run)
        yield from keys(label, "evaluate", run)
        yield from keys(label, "predict", run, *rows, "--out", scratch / f"{label}.csv")
        yield from keys(label, "explain", run, "--resamples", 2)
    yield from keys("v1", "export", scratch / "v1", "--out", scratch / "export")
    yield from keys("v1", "train", scratch / "table", "--max-steps", 2, "--device", "cpu", "--out", scratch / "run")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        print(*sorted({*python_names(), *flags(), *json_keys(Path(folder))}), sep="\n")
