"""Run a saved model on the arrays of an .npz file, with no torch installed.

python examples/serve.py model.safetensors inputs.npz outputs.npz
"""

import sys

import numpy as np

import octavo

model, inputs, outputs = sys.argv[1:]
engine = octavo.load(model)
arrays = np.load(inputs)
names = [each.name for each in engine.program.interface.inputs]
given = dict(zip(names if "arr_0" in arrays else arrays, arrays.values(), strict=True))
result = engine(**{k: x.astype("float32") if x.dtype.kind == "f" else x for k, x in given.items()})
np.savez(outputs, **(result if isinstance(result, dict) else {"output": result}))
print("Labels:", engine.program.metadata.get("labels") or "none stored")
