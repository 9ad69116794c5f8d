"""A GAN on Fashion-MNIST: one Algorithm of two GradientDescents. It also runs under torchrun."""

import fashion_data
import options
import torch
from images import save_rows
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

from stoker import Algorithm, GradientDescent, Pipeline, fit, predict, seed_everything
from stoker.extensions import SimpleExtension

args = options.parse("gan")
seed_everything(0)
size, epochs = (400, 2) if args.quick else (None, 15)
images = fashion_data.load()[0][:size].flatten(1)
NOISE = 32


def descent(model, evaluator):
    optimizer = torch.optim.Adam(model.parameters(), 5e-4, betas=(0.5, 0.999))
    return GradientDescent(Pipeline(model, evaluator), optimizer)


class GAN(Algorithm):
    def __init__(self):
        generator = nn.Sequential(
            nn.Linear(NOISE, 256), nn.ReLU(), nn.Linear(256, 784), nn.Sigmoid()
        )
        critic = nn.Sequential(nn.Linear(784, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))
        self.generator = descent(generator, self.fool)
        self.critic = descent(critic, self.tell_apart)

    def fakes(self, real):
        return self.generator.model(torch.randn(len(real), NOISE, device=real.device))

    def tell_apart(self, critic, batch):
        real, fake = batch[0], self.fakes(batch[0]).detach()
        return (softplus(-critic(real)) + softplus(critic(fake))).mean(), {}, None

    def fool(self, generator, batch):
        fake = self.fakes(batch[0])
        return softplus(-self.critic.model(fake)).mean(), {}, fake

    def process_batch(self, batch):
        critic_loss, _, _ = self.critic.process_batch(batch)
        loss, _, fake = self.generator.process_batch(batch)
        return loss, {"loss": {"critic": critic_loss, "generator": loss}}, fake


class Samples(SimpleExtension):
    """Draws samples, and logs their sliced Wasserstein distance from real images."""

    stage = "measure"
    main_process_only = True

    def do(self, which_callback, *_):
        torch.manual_seed(0)  # the same noise each time; training's own numbers do not move
        real = images[:2000]
        fake = predict(gan.generator.model, torch.randn(len(real), NOISE))
        directions = nn.functional.normalize(torch.randn(784, 256), dim=0)
        gap = (real @ directions).sort(0).values - (fake @ directions).sort(0).values
        self.main_loop.log.current_row["distance"] = gap.abs().mean()
        save_rows(fake[:48].chunk(4), args.run_dir / "samples.png")


gan = GAN()
train = DataLoader(TensorDataset(images), 128, shuffle=True)
samples = Samples(before_first_epoch=True, after_epoch=True)
fit(gan, train, epochs=epochs, extensions=[samples], run_dir=args.run_dir)
