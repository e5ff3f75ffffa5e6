"""`octavo quantize`"""

from pathlib import Path
from typing import Annotated

import typer

import octavo
from octavo.cli import subject
from octavo.cli.inspect import inspect
from octavo.cli.terminal import say
from octavo.errors import OctavoError
from octavo.interop.calibration.samples import Arrays, read_samples
from octavo.program.file import MODEL_FILE
from octavo.writing import check_writable


def quantize(
    model: subject.ModelArgument,
    calibration: Annotated[
        Path, typer.Option(metavar="PATH", help=f"Typical inputs: {subject.DATA_FORMATS}.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ],
    column: subject.ColumnOption = None,
    samples: subject.SamplesOption = subject.DEFAULT_SAMPLES,
    processor: subject.ProcessorOption = None,
    image_size: subject.ImageSizeOption = None,
    min_sqnr_db: subject.FloorOption = None,
) -> None:
    """Quantize a model and save it as one file."""
    check_writable(output, MODEL_FILE)
    chosen = read_samples(calibration, column or (), samples)
    if processor and isinstance(chosen, Arrays):
        raise OctavoError(f"{calibration} holds ready inputs, so leave out --processor.")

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
    fast.metadata.update(source=source.name, calibration=calibrated_on, labels=list(source.labels))
    if source.text_settings:
        fast.metadata["text"] = source.text_settings
    fast.save(output)
    inspect(output)
