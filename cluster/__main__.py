"""`python -m cluster` is the `t2g` command."""

import sys

from cluster.cli import main

sys.exit(main())
