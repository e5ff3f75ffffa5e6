import os

import pytest

from octavo import OctavoError
from octavo.engines.vulkan.adapters import list_adapters


@pytest.fixture(autouse=True)
def adapter():
    try:
        return list_adapters()[0]
    except OctavoError as error:
        (pytest.fail if os.environ.get("OCTAVO_REQUIRE_VULKAN") else pytest.skip)(str(error))
