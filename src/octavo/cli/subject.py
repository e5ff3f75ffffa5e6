"""The options with which `octavo quantize` and `octavo compare` name a model and its samples."""

from typing import Annotated

import typer

DATA_FORMATS = "a text, CSV, TSV or JSON Lines file, a folder of images, or an .npz file"
DEFAULT_SAMPLES = 128

ModelArgument = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A hub name or folder, a .pt2 file, or module:function."),
]
ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="The column, field or array to read. Repeat it for pairs of texts or more arrays.",
    ),
]
SamplesOption = Annotated[
    int, typer.Option(min=1, metavar="N", help="Use at most this many, at even steps.")
]
ProcessorOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The hub name or folder of the tokenizer or image processor, if not the model's.",
    ),
]
ImageSizeOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="PIXELS", help="For a model with no image processor."),
]
FloorOption = Annotated[
    float | None,
    typer.Option(metavar="DB", help="The least SQNR against the float model to accept."),
]
