"""An ordinary steering model to wrap: ImageNet's ResNet-18, with its last stage fine-tuned on the track data.

    python examples/wrapped/resnet18.py track steering.onnx

`track` is the folder that examples/track/prepare.py writes. Only its `train` rows are read. Nothing here uses semint.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

MEAN = torch.tensor([0.485, 0.456, 0.406])
STD = torch.tensor([0.229, 0.224, 0.225])
BATCH = 64
EPOCHS = 3


def pictures(files):
    pixels = torch.from_numpy(np.stack([Image.open(file).convert("RGB") for file in files]))
    return ((pixels / 255 - MEAN) / STD).permute(0, 3, 1, 2)


def main(folder, out):
    torch.manual_seed(0)
    with (folder / "truth.csv").open() as table:
        rows = [row for row in csv.DictReader(table) if row["split"] == "train"]
    rows = rows[::2]  # neighbouring frames are nearly the same
    files = [folder / row["file"] for row in rows]
    labels = torch.tensor([[float(row["steering"])] for row in rows])

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=1)
    model.eval().to(memory_format=torch.channels_last)
    early = nn.Sequential(
        model.conv1, model.bn1, model.act1, model.maxpool, model.layer1, model.layer2, model.layer3
    )
    late = nn.Sequential(model.layer4, model.global_pool, model.fc).train()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        features = torch.cat([early(pictures(files[i : i + BATCH])) for i in range(0, len(files), BATCH)])

    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(rows)).split(BATCH)]
    optimiser = torch.optim.AdamW(late.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, total_steps=len(batches))
    for step, batch in enumerate(batches):
        with torch.autocast("cpu", torch.bfloat16):
            guess = late(features[batch])
        loss = nn.functional.smooth_l1_loss(guess.float(), labels[batch], beta=0.2)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step} of {len(batches)}: loss {loss.item():.3f}", flush=True)

    model.eval().to(memory_format=torch.contiguous_format)
    torch.onnx.export(model, (pictures(files[:1]).contiguous(),), out, external_data=False, verbose=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the labelled folder")
    parser.add_argument("out", type=Path, help="the ONNX file to write")
    main(**vars(parser.parse_args()))
