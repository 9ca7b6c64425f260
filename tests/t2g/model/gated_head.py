"""A new head, in one file."""

from torch import nn

import t2g


class GatedHead(t2g.Table2GraphNetwork):
    def build_head(self, inputs):
        return nn.Sequential(nn.Linear(inputs, 16), nn.GLU(), nn.Linear(8, self.outputs))
