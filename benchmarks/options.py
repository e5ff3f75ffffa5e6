"""The command-line options that the benchmarks share."""

import argparse
from pathlib import Path

from benchmarks.workloads import NAMES, UNTUNED


def model_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument(
        "models",
        nargs="*",
        type=_model_name,
        default=NAMES,
        metavar="MODEL",
        help=f"any of {', '.join(NAMES)} (the default), or {', '.join(UNTUNED)}",
    )
    parser.add_argument(
        "--data",
        type=_folder,
        metavar="DIR",
        help="the data sets (default: the demo's text and synthetic images, with no task metric)",
    )
    parser.add_argument(
        "--saved",
        type=Path,
        metavar="PATH",
        help="use this Octavo file, or MODEL.safetensors in this folder; a missing one is made",
    )
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _model_name(text: str) -> str:
    if text not in NAMES + UNTUNED:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(NAMES + UNTUNED)}")
    return text


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)
