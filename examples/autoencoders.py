"""A VAE with KL annealing and a denoising autoencoder, with their records in one archive."""

import fashion_data
import options
import torch
from images import save_rows
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

import stoker
from stoker.evaluation import Reconstruction, VariationalInference
from stoker.extensions import Schedule
from stoker.records import CostRecord

args = options.parse("autoencoders")
size, epochs = (400, 2) if args.quick else (None, 10)
train_images, test_images = (fashion_data.load(s)[0][:size].flatten(1) for s in ("train", "test"))
train = DataLoader(TensorDataset(train_images), 128, shuffle=True)
test = DataLoader(TensorDataset(test_images), 500)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, outputs))


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(784, 2 * 16), mlp(16, 784)

    def forward(self, x):
        mean, log_spread = self.encoder(x).chunk(2, dim=1)
        posterior = Normal(mean, log_spread.exp())
        z = posterior.rsample()
        return self.decoder(z), z, posterior


def add_noise(x):
    return x + 0.3 * torch.randn_like(x)


def run(name, model, evaluator, extensions=()):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    algorithm = stoker.GradientDescent(stoker.Pipeline(model, evaluator), optimizer)
    folder = args.run_dir / name
    log = stoker.fit(algorithm, train, test, epochs=epochs, extensions=extensions, run_dir=folder)
    CostRecord.write_hdf(CostRecord.from_log(log), args.run_dir / "records.h5", "fashion", name)
    return log


stoker.seed_everything(0)
vae, bound = VAE(), VariationalInference("bernoulli")
annealing = Schedule(bound, "beta", lambda step: stoker.linear_rampup(step, len(train)))
elbo = run("vae", vae, bound, [annealing]).last("valid/loss/elbo")
weighted = stoker.Pipeline(vae, VariationalInference("bernoulli", iw_samples=20))
tighter = stoker.evaluate(weighted, test)["loss/elbo"]
print(f"Test ELBO: {elbo:.1f} nats; importance-weighted with 20 samples: {tighter:.1f}")

stoker.seed_everything(0)
denoiser = nn.Sequential(mlp(784, 64), mlp(64, 784), nn.Sigmoid())
error = run("denoiser", denoiser, Reconstruction(add_noise)).last("valid/loss/mse")
print(f"Test error after denoising: {error:.4f}; the noise's own is 0.09")

clean = test_images[:12]
noisy = add_noise(clean)
rows = [clean, stoker.predict(vae, clean)[0].sigmoid(), noisy, stoker.predict(denoiser, noisy)]
save_rows(rows, args.run_dir / "reconstructions.png")
print(f"Wrote reconstructions.png and records.h5 in {args.run_dir}")
