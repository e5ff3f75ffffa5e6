"""`octavo quantize`"""

from pathlib import Path
from typing import Annotated

import typer

import octavo
from octavo.cli.inspect import inspect
from octavo.cli.output import check_model_output
from octavo.cli.terminal import say
from octavo.interop.calibration.samples import read_samples


def quantize(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub name or folder, a .pt2 file, or module:function."
        ),
    ],
    calibration: Annotated[
        Path,
        typer.Option(
            metavar="PATH",
            help="Typical inputs: a text, CSV, TSV or JSON Lines file, a folder of images, "
            "or an .npz file.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ],
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The column, field or array to read. Repeat it for pairs of texts or more arrays.",
        ),
    ] = None,
    samples: Annotated[
        int, typer.Option(min=1, metavar="N", help="Use at most this many, at even steps.")
    ] = 128,
    processor: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The hub name or folder of the tokenizer or image processor, if not the model's.",
        ),
    ] = None,
    image_size: Annotated[
        int | None,
        typer.Option(min=1, metavar="PIXELS", help="For a model with no image processor."),
    ] = None,
    min_sqnr_db: Annotated[
        float | None,
        typer.Option(metavar="DB", help="The least SQNR against the float model to accept."),
    ] = None,
) -> None:
    """Quantize a model and save it as one file."""
    check_model_output(output)
    chosen = read_samples(calibration, column or (), samples)

    # These import torch, which takes seconds.
    from octavo.interop.calibration.batches import make_batches
    from octavo.interop.calibration.encoders import choose_encoder
    from octavo.interop.models.loading import load_model

    say(f"Loading {model}")
    source = load_model(model, processor)
    encoder = choose_encoder(chosen, source, image_size)
    calibrated_on = f"{len(chosen)} {encoder.description}"
    say(f"Calibrating on {calibrated_on}")
    batches = make_batches(source, encoder, len(chosen))
    fast = octavo.quantize(source.model, batches, min_sqnr_db=min_sqnr_db)
    if program := fast.program:  # With none, `save` names what is left to PyTorch.
        labels = list(source.labels)
        program.metadata.update(source=source.name, calibration=calibrated_on, labels=labels)
    fast.save(output)
    inspect(output)
