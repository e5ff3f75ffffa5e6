"""Each runtime of the race, set up to do its best."""

import os

# Switches off the peers' telemetry, which they look up when they are imported.
os.environ.update(CI="true", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")
