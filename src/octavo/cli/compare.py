"""`octavo compare`"""

from pathlib import Path
from typing import Annotated, Any

import typer

import octavo
from octavo.cli import subject
from octavo.cli.terminal import say, show
from octavo.errors import OctavoError
from octavo.interop.calibration.samples import Samples, read_samples
from octavo.report.comparison import LAYERS_SHOWN


def compare(
    model: subject.ModelArgument,
    data: Annotated[
        Path, typer.Option(metavar="PATH", help=f"What to compare on: {subject.DATA_FORMATS}.")
    ],
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]",
            help="A saved Octavo model. Without one MODEL is quantized first, and then each "
            "layer is measured on the data too.",
        ),
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="What to quantize with, if not the data."),
    ] = None,
    column: subject.ColumnOption = None,
    samples: subject.SamplesOption = subject.DEFAULT_SAMPLES,
    processor: subject.ProcessorOption = None,
    image_size: subject.ImageSizeOption = None,
    min_sqnr_db: subject.FloorOption = None,
    all_layers: Annotated[
        bool, typer.Option("--all", help=f"Show every layer, not the worst {LAYERS_SHOWN}.")
    ] = False,
) -> None:
    """Show where a quantized model differs from the float one."""
    if file and (calibration or min_sqnr_db is not None):
        raise OctavoError(
            f"{file} is quantized already, so --calibration and --min-sqnr-db cannot change it. "
            "Leave out either them or the file."
        )
    checked = read_samples(data, column or (), samples)
    typical = read_samples(calibration, column or (), samples) if calibration else checked
    fast = file and octavo.load(file)

    # These import torch, which takes seconds.
    from octavo.interop.calibration.batches import make_batches
    from octavo.interop.calibration.encoders import choose_encoder
    from octavo.interop.models.loading import load_model

    def batches(action: str, chosen: Samples) -> Any:
        encoder = choose_encoder(chosen, source, image_size)
        say(f"{action} on {len(chosen)} {encoder.description}")
        return make_batches(source, encoder, len(chosen))

    say(f"Loading {model}")
    source = load_model(model, processor, pooled=not fast or "text" in fast.program.metadata)
    if not fast:
        fast = octavo.quantize(
            source.model, batches("Calibrating", typical), min_sqnr_db=min_sqnr_db
        )
    comparison = octavo.compare(source.model, fast, batches("Comparing", checked))
    show(*comparison.parts(None if all_layers else LAYERS_SHOWN))
