"""Race SentenceTransformer.encode on Octavo against its own ONNX int8 back end, on STS-B.

python -m benchmarks.sentences --data DIR --peer-python PYTHON

That back end needs transformers 4, so it runs in another environment, which has
`sentence-transformers[onnx]`. Each side is a process that encodes when it is asked to.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import benchmarks.runtimes  # noqa: F401 (it turns telemetry off)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def with_octavo(sentences: list[str], options: argparse.Namespace) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    import octavo

    if not (saved := options.saved / "octavo.pt").exists():
        model = SentenceTransformer(MODEL, device="cpu")
        torch.save(octavo.quantize(model, sentences[:: len(sentences) // 64][:64]), saved)
    return torch.load(saved, weights_only=False)


def with_onnx(sentences: list[str], options: argparse.Namespace) -> Any:
    import onnxruntime
    from sentence_transformers import SentenceTransformer, export_dynamic_quantized_onnx_model

    if not (folder := options.saved / options.preset).exists():
        model = SentenceTransformer(MODEL, backend="onnx", model_kwargs={"export": True})
        model.save(str(folder))
        export_dynamic_quantized_onnx_model(model, options.preset, str(folder), file_suffix="int8")
    session = onnxruntime.SessionOptions()
    session.intra_op_num_threads = options.threads
    settings = {"file_name": "onnx/model_int8.onnx", "session_options": session}
    return SentenceTransformer(str(folder), backend="onnx", model_kwargs=settings)


def serve(options: argparse.Namespace) -> None:
    import torch
    from scipy.stats import spearmanr

    with (options.data / "stsb" / "dev.csv").open(encoding="utf-8", newline="") as file:
        pairs = list(csv.reader(file))
    sentences = [text for pair in pairs for text in pair[:2]]
    torch.set_num_threads(options.threads)
    answers, sys.stdout = sys.stdout, sys.stderr
    model = {"octavo": with_octavo, "onnx": with_onnx}[options.side](sentences, options)
    model.encode(sentences[:64])
    print(json.dumps(version("sentence-transformers")), file=answers, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        embeddings = model.encode(sentences, batch_size=options.batch_size)
        seconds = time.perf_counter() - start
        cosines = (embeddings[::2] * embeddings[1::2]).sum(1)
        score = spearmanr(cosines, [float(pair[2]) for pair in pairs]).statistic
        print(json.dumps([seconds, 100 * float(score)]), file=answers, flush=True)


def race(options: argparse.Namespace) -> None:
    sides: dict[str, Any] = {}
    for side, python in (("octavo", sys.executable), ("onnx", options.peer_python)):
        command = [python, "-m", "benchmarks.sentences", *sys.argv[1:], "--side", side]
        command += ["--saved", options.saved]
        sides[side] = subprocess.Popen(
            ["env", f"OCTAVO_THREADS={options.threads}", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
    versions = {side: json.loads(process.stdout.readline()) for side, process in sides.items()}
    results: dict[str, list[Any]] = {side: [] for side in sides}
    for _ in range(options.rounds):
        for side, process in sides.items():
            time.sleep(0.1)
            print(file=process.stdin, flush=True)
            results[side].append(json.loads(process.stdout.readline()))
    for side, process in sides.items():
        process.communicate()
        if results[side]:
            seconds, score = map(statistics.median, zip(*results[side], strict=True))
            print(f"{side:7} {versions[side]}  {seconds:.2f} s  Spearman {score:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="as for benchmarks.race")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--preset", default="avx2", help="the peer's quantization config")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--saved", type=Path, help="a folder that keeps the quantized models")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.saved = options.saved or Path(folder)
        (serve if options.side else race)(options)


if __name__ == "__main__":
    main()
