"""A new task, in one file: least squares on the square root of an amount."""

import numpy as np

import t2g
from t2g.tasks import Regression


class Root(Regression):
    def standardise(self, values):
        return (values / self.mean).clip(0) ** 0.5 - 1

    def restore(self, standard):
        return self.mean * (standard + 1) ** 2

    def derivatives(self, outputs, labels):
        return outputs - self.standardise(labels)[:, None], np.ones_like(outputs)


class RootNetwork(t2g.Table2GraphNetwork):
    @classmethod
    def build_task(cls, target, options):
        return Root.of(target)
