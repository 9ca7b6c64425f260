"""One file for each `--model`, with a class `Model`. The files' names are the list of models."""

from pkgutil import iter_modules

MODELS = tuple(sorted(module.name.replace("_", "-") for module in iter_modules(__path__)))
