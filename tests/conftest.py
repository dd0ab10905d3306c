import os
from pathlib import Path

import pytest

# As in the command, since the suite is mostly compiling. test_devices.py runs the jobs under XLA's defaults.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true")


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora (`data/`) and users' files (`files/`)."""
    if "JEMAP_SHARED" not in os.environ:
        pytest.skip("JEMAP_SHARED is not set")
    return Path(os.environ["JEMAP_SHARED"])
