"""Reading and writing elements. WGSL knows only words, and quads of four words."""

from collections.abc import Sequence

from octavo.engines.vulkan.shader import RUN, Kernel, is_multiple, split
from octavo.program.dims import Dim
from octavo.program.views import ITEM_SIZES, View


def call(k: Kernel, access: str, view: View, index: Dim, *arguments: str) -> str:
    """One of the functions of `bindings.py`, on the view's buffer."""
    k.accesses.setdefault(str(view.buffer), set()).add(access)
    number = [*k.accesses].index(str(view.buffer))
    return f"{access}{number}({', '.join((k.render(index), *arguments))})"


def address(view: View, point: Sequence[Dim]) -> Dim:
    return sum((i * stride for i, stride in zip(point, view.strides, strict=False)), view.offset)


def quad(k: Kernel, view: View, index: Dim) -> str:
    return k.let(call(k, "quad", view, index))


def word(k: Kernel, view: View, index: Dim) -> str:
    """Neighbours that are known to lie in one quad share its load."""
    if parts := split(index, 4):
        return k.let(f"{quad(k, view, parts[0])}[{parts[1]}]")
    return k.let(call(k, "word", view, index))


def locate(k: Kernel, view: View, index: Dim) -> tuple[Dim, str]:
    """The word that holds an element of 32 bits or fewer, and the element's first bit in it."""
    size = ITEM_SIZES[view.dtype]
    if parts := split(index, 4 // size):
        return parts[0], f"{8 * size * parts[1]}u"
    place = k.render(index)
    return k.index(f"{place} >> {2 // size}u"), k.let(
        f"u32({place} & {4 // size - 1}) * {8 * size}u"
    )


def word_from(k: Kernel, view: View, index: Dim) -> str:
    """The four bytes that start at an element."""
    place, shift = locate(k, view, index)
    if shift == "0u":
        return word(k, view, place)
    return k.let(f"funnel({word(k, view, place)}, {word(k, view, place + 1)}, {shift})")


def narrowed(value: str, dtype: str) -> str:
    """The low bits of an i32, as a value of `dtype`."""
    spare = 32 - 8 * ITEM_SIZES[dtype]
    if dtype in ("int8", "int16"):
        return f"(({value}) << {spare}u) >> {spare}u"
    return {"uint8": f"({value}) & 255", "bool": f"(({value}) & 255) != 0"}.get(dtype, value)


def load(k: Kernel, view: View, index: Dim) -> str:
    """WGSL keeps an index that is out of range inside the binding, and gives some value."""
    if view.dtype == "int64":
        return k.let(f"wide({word(k, view, 2 * index)}, {word(k, view, 2 * index + 1)})")
    place, shift = locate(k, view, index)
    whole = word(k, view, place)
    return k.let(narrowed(whole if shift == "0u" else f"{whole} >> {shift}", view.dtype))


def store(k: Kernel, view: View, index: Dim, value: str) -> None:
    """Other threads may be writing the rest of the word."""
    size = ITEM_SIZES[view.dtype]
    if size >= 4:
        _store_words(k, view, index * (size // 4), _words([value], view.dtype))
    else:
        place, shift = locate(k, view, index)
        mask = f"i32({256**size - 1}u << {shift})"
        bits = f"({_words([value], view.dtype)[0]}) << {shift}"
        k.emit(call(k, "set_bits", view, place, mask, bits) + ";")


def store_run(
    k: Kernel,
    view: View,
    points: Sequence[Sequence[Dim]],
    values: Sequence[str],
    valid: Sequence[str],
    has_room: bool = False,
) -> None:
    """With `has_room`, the whole run may be written if its first element is valid."""
    first, *others = indices = [address(view, point) for point in points]
    has_room |= len(set(valid)) == 1 or view.buffer in k.shop.padded_rows
    is_adjacent = others == [first + step for step in range(1, RUN)]
    if has_room and is_adjacent and is_multiple(start := first * ITEM_SIZES[view.dtype], 4):
        with k.when(valid[0]):
            _store_words(k, view, start // 4, _words(values, view.dtype))
        return
    for index, value, is_valid in zip(indices, values, valid, strict=True):
        with k.when(is_valid):
            store(k, view, index, value)


def validity(k: Kernel, first: Dim, length: Dim, *conditions: str) -> list[str]:
    """Which elements of the run from `first`, a multiple of four, lie within `length`."""
    if is_multiple(length, RUN):
        return [k.both(k.below(first, length), *conditions)] * RUN
    return [k.both(k.below(first + step, length), *conditions) for step in range(RUN)]


def _words(values: Sequence[str], dtype: str) -> list[str]:
    size = ITEM_SIZES[dtype]
    if size >= 4:
        halves = ("i32({})", "i32({} >> 32u)") if size == 8 else ("{}",)
        return [half.format(value) for value in values for half in halves]
    fields = [
        f"((i32({value}) & {256**size - 1}) << {8 * size * place % 32}u)"
        for place, value in enumerate(values)
    ]
    return [" | ".join(fields[i : i + 4 // size]) for i in range(0, len(fields), 4 // size)]


def _store_words(k: Kernel, view: View, index: Dim, words: Sequence[str]) -> None:
    if len(words) % 4 == 0 and is_multiple(index, 4):
        for i in range(0, len(words), 4):
            value = f"vec4<i32>({', '.join(words[i : i + 4])})"
            k.emit(call(k, "set_quad", view, (index + i) // 4, value) + ";")
    else:
        for i, value in enumerate(words):
            k.emit(call(k, "set_word", view, index + i, value) + ";")
