"""What each rank does in test_ranks.py. It leaves its findings in FOLDER/RANK.pt."""

import copy
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
from step_oracle import flat, last_rays, step_gradients
from torch import nn
from typer.testing import CliRunner

import raygrid
from raygrid import nerf
from raygrid.cli import app
from raygrid.nerf.data import photos as photos_module
from raygrid.nerf.runtime.outputs import Output
from raygrid.nerf.runtime.ranks import join_ranks
from raygrid.nerf.training.exposure import Exposures

SETTINGS = nerf.Settings(sample_budget=4096)
STEPS = 192
MIXED_SETTINGS = nerf.Settings(sample_budget=8192, config=nerf.FieldConfig(log2_table_size=12))


class Model(nn.Module):
    """Every public module that has state."""

    def __init__(self):
        super().__init__()
        self.occupancy = raygrid.OccupancyGrid([-1, -1, -1, 1, 1, 1], 8)
        self.grid = raygrid.HashGrid(3, 4, 2, 8, 4, 32)
        self.mlp = raygrid.FusedMLP(8, 4, 16, 1, bias=True, precision=torch.float32)
        nn.init.uniform_(self.grid.table, -1, 1)

    def forward(self, origins):
        directions = origins.new_tensor([0, 0, 1]).expand_as(origins)
        samples = self.occupancy.march(origins, directions, step=0.2)
        raw = self.mlp(self.grid(samples.positions(origins, directions) / 2 + 0.5))
        blend = raygrid.composite(samples, raygrid.truncated_exp(raw[:, 0]), raw[:, 1:].sigmoid())
        return (blend.values - 0.3).square().mean()


def make_model(seed, device):
    torch.manual_seed(seed)
    model = Model()
    model.occupancy.occupied = torch.rand(8, 8, 8) < 0.7
    return model.to(device)


def fit_model(model, part, device):
    """Three steps on `part` of each batch. In the second, the last half's rays all miss."""
    optimizer = torch.optim.SGD(model.parameters(), 5.0)
    generator = torch.Generator().manual_seed(0)
    for step in range(3):
        origins = torch.rand(16, 3, generator=generator) * 2 - torch.tensor([1, 1, 4])
        origins[8:, 0] += 5 * (step == 1)
        optimizer.zero_grad()
        model(origins[part].to(device)).backward()
        optimizer.step()


def modules(ranks):
    model = make_model(ranks.rank, ranks.device)
    parallel = nn.parallel.DistributedDataParallel(
        model, process_group=ranks.device_group, gradient_as_bucket_view=True
    )
    each = 16 // ranks.count
    fit_model(parallel, slice(each * ranks.rank, each * (ranks.rank + 1)), ranks.device)
    fitted = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = raygrid.FusedAdam(model.parameters())
    for _ in range(2):
        parallel(torch.rand(8, 3, device=ranks.device) - 0.5).backward()
        optimizer.step()
    return {"sgd": fitted, "adam": model.state_dict()}


def mixed_frames(capture):
    """Five photos, so that shares are uneven."""
    return nerf.load_capture(capture, downscale=2).train[:5]


def snapshot(trainer):
    state, last = trainer.state, trainer.statistics()
    shared = [t for name, t in state.items() if name not in ("ray_count", "loss_scale")]
    counts = last.step, last.skipped_steps, float(trainer.work.control["step"])
    return [t.cpu().clone() for t in (*trainer.field.state_dict().values(), *shared)], counts


def steps(ranks, capture):
    frames = mixed_frames(capture)
    photos = nerf.PhotoSet(ranks.share(frames))
    settings = replace(MIXED_SETTINGS, seed=3, distortion_steps=1)
    trainer = nerf.Trainer(photos, ranks.device, settings, ranks=ranks)
    found = {"space": trainer.field.space, "settings": settings}
    exposures = Exposures(5, ranks.share(range(5)), ranks.device, ranks)
    exposures.own["slope"].copy_(2 - exposures.own_rows[:, None])
    exposures.own["curvature"].fill_(9)
    exposures.refit(torch.ones(1, device=ranks.device), 1.0)
    found["refitted"] = exposures.table["gain"][:, 0].cpu(), exposures.own["gain"][:, 0].cpu()
    found["loss_scale"] = trainer.train(steps=40).loss_scale

    trainer.compute_gradients()
    found["gains"] = trainer.state["exposure.gain"].cpu().clone()
    found["field"], found["rays"] = copy.deepcopy(trainer.field).cpu(), last_rays(trainer)
    found["gradient"] = {name: part.cpu() for name, part in step_gradients(trainer).items()}
    trainer.apply_gradients()
    trainer.steps += 1

    found["before_overflow"] = snapshot(trainer)
    if ranks.rank == ranks.count - 1:
        trainer.work.settings = replace(settings, distortion_weight=1e38)
        trainer.state["loss_scale"].fill_(2.0**20)
    trainer.train(steps=42)
    found["after_overflow"] = snapshot(trainer)

    trainer.work.settings = settings
    trainer.state["loss_scale"].fill_(128.0)
    trainer.seconds += 0.1 * ranks.rank  # Clocks disagree, and one rank is slower.
    for _ in trainer.run(nerf.training.schedule.Budget(ranks.greatest(trainer.seconds) + 0.3)):
        time.sleep(0.01 * ranks.rank)
    found["timed"] = snapshot(trainer)
    return found


def whole_run(ranks, capture, folder):
    read, decode = [], photos_module._decode
    photos_module._decode = lambda frame, *rest: read.append(frame.path) or decode(frame, *rest)

    def interrupt(progress):
        if progress.statistics.step >= 32 and ranks.rank == ranks.count - 1:
            signal.raise_signal(signal.SIGTERM)

    options, message = {"device": ranks.device, "steps": STEPS}, None
    try:
        nerf.train(capture, folder / "run", settings=SETTINGS, on_progress=interrupt, **options)
    except KeyboardInterrupt as stop:
        message = str(stop)
    run = nerf.train(capture, folder / "run", resume=True, **options)
    photos_module._decode = decode
    field = flat(run.field).cpu(), run.field.occupancy.cpu()
    return {"interrupt": message, "read": set(read), "field": field, "metrics": run.metrics}


def commands(ranks, capture, folder):
    def invoke(*words):
        result = CliRunner().invoke(app, [*map(str, words), "--device", ranks.device.type])
        return result.exit_code, result.stdout, result.stderr

    def spoil():
        shutil.copytree(capture, folder / "spoilt")
        photo = folder / "spoilt/images/002.png"
        photo.write_bytes(photo.read_bytes()[:300])

    ranks.from_rank(0, spoil)
    run, tiny = folder / "run", ("--steps", 2, "--downscale", 4)
    saved, write = [], Output.write
    Output.write = lambda self, name, content: saved.append(name) or write(self, name, content)
    return {
        "train": invoke("train", capture, "--out", folder / "tiny", *tiny),
        "again": invoke("train", capture, "--out", folder / "tiny", *tiny),
        "spoilt": invoke("train", folder / "spoilt", "--out", folder / "unused", *tiny),
        "apart": invoke("train", capture, "--out", folder / f"apart-{ranks.rank}", *tiny),
        "eval": invoke("eval", run, "--json"),
        "frames": invoke("render", run, "--frames", 5, "--out", folder / "frames"),
        "video": invoke("render", run, "--frames", 5, "--out", folder / "orbit.mp4"),
        "saved": [name for name in saved if name.startswith("orbit")],
    }


def main():
    capture, folder, device = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    ranks = join_ranks(device)
    found = {
        "backend": torch.distributed.get_backend(ranks.device_group),
        "steps": steps(ranks, capture),
        "modules": modules(ranks),
        "run": whole_run(ranks, capture, folder),
        "commands": commands(ranks, capture, folder),
    }
    torch.save(found, folder / f"{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main()
