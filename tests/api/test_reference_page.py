import inspect
import re
from pathlib import Path

import octavo

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()


def call_form(name):
    """A function's signature without annotations, or any other name alone."""
    if not inspect.isfunction(value := getattr(octavo, name)):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return name + str(bare).replace("'", '"')


def test_the_page_has_every_public_name_with_its_signature():
    shown = set(re.findall(r"`([^`]+)`", PAGE))
    assert [form for form in map(call_form, octavo.__all__) if form not in shown] == []
