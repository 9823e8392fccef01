"""`python -m mechprobe`."""

import sys

from mechprobe.cli import main

sys.exit(main())
