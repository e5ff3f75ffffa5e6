"""Checking that a pass gets the kind of graph that it works on."""

from torch.fx import GraphModule

from octavo.errors import OctavoError

_MAKERS = {
    "captured": "octavo.capture",
    "observed": "octavo.prepare or octavo.insert_observers",
    "reference": "octavo.convert_to_reference or octavo.insert_quant_dequant",
}


def stage_of(module: object) -> str | None:
    if isinstance(module, GraphModule) and "interface" in module.meta:
        return module.meta.get("stage", "captured")
    return None


def require_stage(module: object, *stages: str) -> None:
    if (stage := stage_of(module)) in stages:
        return
    if hasattr(module, "variants"):
        raise OctavoError(
            "This needs one graph, but the model is held as graphs within Python code. Give each "
            "of its variants(), or use octavo.convert_to_reference or octavo.convert on the whole."
        )
    given = "another torch.fx graph" if isinstance(module, GraphModule) else None
    given = f"the result of {_MAKERS[stage]}" if stage else given or f"a {type(module).__name__}"
    raise OctavoError(f"This needs the result of {_MAKERS[stages[0]]}, but was given {given}.")
