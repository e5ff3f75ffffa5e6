"""HTML and SVG built as a tree, so that text can never become markup."""

from xml.etree.ElementTree import Element, tostring

from octavo.program.plain_text import printable


def tag(name: str, /, *children: Element | str | None, **attributes: object) -> Element:
    """In an attribute's name, `_` stands for `-`; a last one is dropped, as in `class_`."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            text = f"{value:.6g}" if isinstance(value, float) else printable(str(value))
            element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def serialize(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
