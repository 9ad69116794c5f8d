"""A small diffusion model of Fashion-MNIST. `stoker view` shows its samples under a slider."""

import fashion_data
import options
import torch
from torch import nn
from torch.nn.functional import mse_loss, silu
from torch.utils.data import DataLoader, TensorDataset

from stoker import GradientDescent, Pipeline, fit, seed_everything
from stoker.extensions import GradientMonitor, SimpleExtension, WeightMonitor
from stoker.media import Image

args = options.parse("diffusion")
seed_everything(0)
steps, every = (12, 4) if args.quick else (3000, 100)
SIDE, WIDTH = 28, 384
images, labels = fashion_data.load()
images = images.flatten(1) * 2 - 1


class Denoiser(nn.Module):
    """Gives the clean image, from a noisy one, its class, and a time from 0 (clean) to 1."""

    def __init__(self):
        super().__init__()
        self.read = nn.Linear(SIDE**2, WIDTH)
        self.label, self.time = nn.Embedding(10, WIDTH), nn.Linear(8, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.draw = nn.Linear(WIDTH, SIDE**2)

    def forward(self, noisy, label, time):
        waves = torch.cos(time * torch.arange(1, 9, device=time.device) * torch.pi)
        hidden = self.read(noisy * (1 - time)) + 0.3 * self.label(label) + self.time(waves)
        for block in self.blocks:
            hidden = hidden + block(silu(hidden))
        return self.draw(silu(hidden))


def mix(clean, noise, time):
    return (1 - time) * clean + time * noise


def denoising(model, batch):
    clean, label = batch
    time = torch.rand(len(clean), 1, device=clean.device) ** 0.5
    estimate = model(mix(clean, torch.randn_like(clean), time), label, time)
    return mse_loss(estimate, clean), {}, estimate


class Samples(SimpleExtension):
    """Draws six images of each class, from the same noise each time."""

    stage = "measure"
    main_process_only = True

    @torch.no_grad()
    def do(self, which_callback, *_):
        torch.manual_seed(0)  # Training's own random numbers do not move.
        device = model.draw.weight.device
        label = torch.arange(10, device=device).repeat(6)
        noisy = torch.randn(len(label), SIDE**2, device=device)
        for time in torch.linspace(1, 0.1, 10, device=device):
            clean = model(noisy, label, time.expand(len(label), 1)).clamp(-1, 1)
            noisy = mix(clean, torch.randn_like(clean), time - 0.1)
        grid = clean.view(-1, 1, SIDE, SIDE)
        image = Image(grid, "A column for each class", value_range=(-1, 1), columns=10)
        self.main_loop.log.current_row["samples"] = image


model = Denoiser()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.2)
fit(
    GradientDescent(Pipeline(model, denoising), optimizer, scheduler=scheduler),
    DataLoader(TensorDataset(images, labels), 128, shuffle=True),
    steps=steps,
    extensions=[
        Samples(before_first_epoch=True, every_n_batches=every),
        WeightMonitor(histograms=True, every_n_batches=every),
        GradientMonitor(histograms=True, every_n_batches=every),
    ],
    run_dir=args.run_dir,
)
print(f"To see the samples: stoker view {args.run_dir}")
