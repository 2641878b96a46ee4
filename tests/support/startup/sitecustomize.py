"""Python runs this in each process that a test starts, except under `--thorough`.

Collecting the cycles among torch's objects, as they are imported and again at exit, would take a
fifth of a short process's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
