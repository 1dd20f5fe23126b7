"""`python -m composable_fsdp`."""

import sys

from ._cli import main

sys.exit(main())
