"""Ways to damage a saved model: blindly, or with its checksum made right again."""

import dataclasses
import json
import math
import typing

import numpy as np
import safetensors.numpy

from octavo.program import file
from octavo.program.expr import OPS, Expr
from octavo.program.interface import Input
from octavo.program.steps import Step, Window
from octavo.program.views import ITEM_SIZES, View

_INTEGERS = [0, 1, 2, 3, -1, 255, 256, 2**15, 2**24, 2**30, 2**31, 2**32, 2**40, 2**62, -(2**63)]
_FLOATS = [0.0, -0.0, 1.0, -1.0, 1e-45, 3e38, 1e300, math.inf, -math.inf, math.nan]
_STRANGE = [None, True, 0.5, 2**64, "", "#-1", 'x"; call void @abort()', "\ud800", [], {}, [[]]]
_WORDS = [
    [*OPS, "const", "load", "gather", "total"],
    [*ITEM_SIZES, "float16"],
    ["max", "sum", "long_sum"],
]
_WORDS += [[kind.kind for kind in typing.get_args(Step)], ["//", "min", "max"], ["==", "!=", ">="]]
# A field that has its default is not in the file, so it has to be added to be changed.
_RECORDS = [
    {field.name for field in dataclasses.fields(kind)}
    for kind in (*typing.get_args(Step), Window, View, Expr, Input)
]


def damage_bytes(content, rng):
    data, header = bytearray(content), 8 + int.from_bytes(content[:8], "little")
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(rng.choice([8, header, header, len(content)]), len(data)) or 1)
        span, source = rng.choice([1, 2, 8, 100]), rng.randrange(len(content))
        digits = [i for i in range(at, min(at + 50, len(data))) if chr(data[i]).isdigit()]
        match rng.randrange(7):
            case 0 if data:
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at : at + span] = rng.randbytes(span)
            case 2:
                data[at : at + span] = content[source : source + span]
            case 3:
                del data[at : at + span]
            case 4:
                data[at:at] = content[source : source + span]
            case 5 if digits:
                data[digits[0]] = rng.choice(b"0123456789")
            case _:
                del data[source:]
    return bytes(data)


def craft(structure_text, constants, rng):
    structure, constants = json.loads(structure_text), dict(constants)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if constants and rng.random() < 0.08:
            _change_constant(constants, rng)
        else:
            _change_structure(structure, rng)
    text = json.dumps(structure)
    header = {"version": file.FORMAT_VERSION, "program": text}
    header["checksum"] = file._checksum(text, constants)[0]
    return safetensors.numpy.save(constants, {f"octavo.{k}": str(v) for k, v in header.items()})


def _change_constant(constants, rng):
    name = rng.choice(sorted(constants))
    x = constants.pop(name)
    noise = np.frombuffer(rng.randbytes(x.nbytes), x.dtype).reshape(x.shape)
    extreme = np.frombuffer(bytes([rng.choice([0x7F, 0x80, 0xFF])]) * x.nbytes, x.dtype)
    with np.errstate(all="ignore"):
        other = x.astype(rng.choice([*ITEM_SIZES, "float16", "uint64"]))
    choices = [noise, extreme.reshape(x.shape), other, x.T, x.ravel(), x.ravel()[:-1], x[None]]
    constants[rng.choice([name] * 9 + ["input.0"])] = np.array(rng.choice(choices), order="C")


def _places(data):
    for key, item in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(item, dict | list):
            yield from _places(item)


def _change_structure(structure, rng):
    # Part by part, or nearly all changes would fall on the long table of expressions.
    parts = [name for name in structure if name != "metadata"] + ["steps", "views", "views"]
    part = structure[rng.choice(parts)]
    if not (places := [*_places(part)]):
        return
    holder, key = rng.choice(places)
    old, roll = holder[key], rng.random()
    if roll < 0.06:
        del holder[key]
    elif roll < 0.12:
        holder[key] = json.loads(json.dumps(rng.choice(_STRANGE)))
    elif roll < 0.3 or (isinstance(old, dict | list) and roll < 0.5):
        alike = [h[k] for h, k in places if type(h[k]) is type(old)]
        holder[key] = json.loads(json.dumps(rng.choice(alike)))
    else:
        holder[key] = _near(old, structure, rng)


def _near(old, structure, rng):
    row = f"#{rng.randrange(len(structure[rng.choice(['formulas', 'views'])]) + 1)}"
    match old:
        case bool():
            return not old
        case int():
            close = [old + 1, old - 1, old * 2, old + 16, row]
            return rng.choice(close if rng.random() < 0.5 else _INTEGERS)
        case {"float": _}:
            return {"float": rng.choice(_FLOATS).hex()}
        case str() if old[:1] == "#" and old[1:].isdecimal():
            return rng.choice([f"#{int(old[1:]) + rng.choice([-2, -1, 1])}", row, *_INTEGERS[:2]])
        case str():
            buffers = [*structure["temporaries"], "input.0", "constant.0", "constant.1", None]
            return rng.choice(next((words for words in _WORDS if old in words), buffers))
        case list() if old:
            item = json.loads(json.dumps(rng.choice(old)))
            return rng.choice([[*old, item], old[1:], rng.sample(old, len(old))])
        case dict():
            absent = [n for names in _RECORDS if old.keys() - {"kind"} < names for n in names]
            number = {"float": rng.choice(_FLOATS).hex()}
            value = rng.choice([row, row, True, number, 1, rng.choice(_INTEGERS)])
            return {**old, rng.choice(sorted({*absent} - old.keys()) or ["extra"]): value}
    return row
