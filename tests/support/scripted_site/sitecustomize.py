"""Python imports this at its start in every process that `Script.environment` reaches, workers included."""

import re
import sys

# Ray's own services have no use for it, and must start quickly.
if re.search(r"-m gemmery|gemmery\._tuning\.bench|default_worker\.py", " ".join(sys.orig_argv[1:4])):
    from support.scripted import install

    install()
