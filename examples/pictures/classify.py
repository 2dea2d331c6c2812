"""Label a folder of pictures with ResNet-18, in volunteers' browsers.

pip install huggingface-hub onnx pillow safetensors
python classify.py PICTURES --out results
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import resnet
from PIL import Image, ImageOps

from meshpeer.sdk import Mesh, MeshError

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


def pixels(picture):
    crop = ImageOps.fit(picture, (224, 224), Image.Resampling.BICUBIC, bleed=0.025)
    return ((np.asarray(crop) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None].astype(np.float32)


def prepare(pictures, work):
    """Returns a trial for each picture."""
    trials = []
    for path in sorted(path for path in pictures.rglob("*") if path.is_file()):
        try:
            picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        except OSError:
            print(f"skipped {path.name}: it is not a picture", file=sys.stderr)
            continue
        np.save(work / f"{len(trials)}.npy", pixels(picture))
        ImageOps.contain(picture, (320, 320)).save(work / f"{len(trials)}.jpg")
        trials.append({"file": str(path.relative_to(pictures)), "n": len(trials)})
    if not trials:
        sys.exit(f"There are no pictures in {pictures}.")
    (work / "resnet18.onnx").write_bytes(resnet.export())
    (work / "labels.txt").write_text("\n".join(resnet.labels()))
    return trials


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--out", help="receives each picture's scores, and results.csv")
    parser.add_argument("--budget", default="1", help="in USDC")
    options = parser.parse_args()
    command = ["onnx", "resnet18.onnx", "{n}.npy", "--labels", "labels.txt", "--picture", "{n}.jpg"]
    with tempfile.TemporaryDirectory() as work, Mesh() as mesh:
        grid = prepare(options.pictures, Path(work))
        trials = mesh.map(command, grid, gpu="webgpu", dir=work, out=options.out, budget=options.budget)
    for trial in trials:
        found = trial.metrics
        label = f"{found['label']} ({found['probability']:.0%})" if found else trial.reason or trials.reason
        print(f"{trial.params['file']}: {label}")
    print("See them with `meshctl dashboard`, under Jobs.", file=sys.stderr)
    sys.exit(trials.state != "succeeded")


if __name__ == "__main__":
    try:
        main()
    except MeshError as error:
        sys.exit(str(error))
