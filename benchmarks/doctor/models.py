"""The models and algorithms that the cases are built from."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.doctor.data import VOCABULARY, loader, manual
from stoker import Algorithm, GradientDescent, Pipeline
from stoker.evaluation import Classification, LanguageModeling


class Net(nn.Module):
    """Named parts, and a function `(self, *inputs)` as the forward pass."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs, **options):
        return self.run(self, *inputs, **options)


def mlp(*widths, activation=nn.ReLU):
    widths = widths or (64, 48, 10)
    layers = [nn.Linear(widths[0], widths[1])]
    for fan_in, fan_out in itertools.pairwise(widths[1:]):
        layers += [activation(), nn.Linear(fan_in, fan_out)]
    return nn.Sequential(*layers)


def two_parts(run=lambda m, x: m.head(F.relu(m.body(x))), **more):
    return Net(run, body=nn.Linear(64, 48), head=nn.Linear(48, 10), **more)


def cnn(norm=nn.Identity):
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, 2), norm(8), nn.ReLU(), nn.Conv2d(8, 16, 3), norm(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )


def row_reader(**options):
    """An LSTM that reads a digit row by row."""
    return Net(
        lambda m, x: m.head(m.lstm(x.view(-1, 8, 8))[0][:, -1]),
        lstm=nn.LSTM(8, 24, **options),
        head=nn.Linear(24, 10),
    )


def causal(length):
    return nn.Transformer.generate_square_subsequent_mask(length)


def encoder(layers=2, batch_first=True, **options):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=batch_first, **options)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


class Writer(nn.Module):
    """A next-character model on a stock `nn.TransformerEncoder`."""

    def __init__(self, mask=causal, **options):
        super().__init__()
        self.mask = mask
        self.embed, self.position = nn.Embedding(VOCABULARY, 32), nn.Parameter(torch.zeros(17, 32))
        self.blocks, self.head = encoder(**options), nn.Linear(32, VOCABULARY)

    def forward(self, input_ids):
        length = input_ids.shape[1]
        states = self.embed(input_ids) + self.position[:length]
        return self.head(self.blocks(states, mask=self.mask(length)))


def recurrent_writer(**options):
    width = 32 * (1 + options.get("bidirectional", False))
    return Net(
        lambda m, ids: m.head(m.lstm(m.embed(ids))[0]),
        embed=nn.Embedding(VOCABULARY, 32),
        lstm=nn.LSTM(32, 32, **options),
        head=nn.Linear(width, VOCABULARY),
    )


def next_character(model, batch):
    (ids,) = batch
    logits = model(ids[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()), {}, None


class VAE(nn.Module):
    def __init__(self, finish=nn.Identity):
        super().__init__()
        self.encode, self.decode, self.finish = mlp(64, 32, 8), mlp(4, 32, 64), finish()

    def forward(self, x):
        mean, log_scale = self.encode(x).chunk(2, -1)
        posterior = torch.distributions.Normal(mean, log_scale.exp())
        z = posterior.rsample()
        return self.finish(self.decode(z)), z, posterior


class LoRA(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class GAN(Algorithm):
    def __init__(self, penalty=0.0, fakes=lambda images: images):
        generator, critic = mlp(8, 32, 64).append(nn.Sigmoid()), mlp(64, 32, 1)

        def score(images, real):
            logits = critic(images)
            return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, real))

        def criticise(_, batch):
            real = batch[0].clone().requires_grad_(bool(penalty))
            loss = score(real, 1.0) + score(generator(torch.randn(len(real), 8)).detach(), 0.0)
            if penalty:
                (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
                loss = loss + penalty * slope.square().sum(1).mean()
            return loss, {}, None

        def fool(_, batch):
            return score(fakes(generator(torch.randn(len(batch[0]), 8))), 1.0), {}, None

        self.critic, self.generator = descent(critic, criticise), descent(generator, fool)

    def process_batch(self, batch):
        critic_loss = self.critic.process_batch(batch)[0]
        return self.generator.process_batch(batch)[0], {"loss": {"critic": critic_loss}}, None


class ByHand(Algorithm):
    """An algorithm without a `GradientDescent`."""

    def __init__(self, model, optimizer, loss=F.cross_entropy):
        self.model, self.optimizer, self.loss = model, optimizer, loss

    def process_batch(self, batch):
        self.optimizer.zero_grad()
        loss = self.loss(self.model(batch[0]), batch[1])
        loss.backward()
        self.optimizer.step()
        return loss.detach(), {}, None


def scored_by(loss):
    """An evaluator from a function of the output and the target."""
    return lambda model, batch: (loss(model(batch[0]), batch[1]), {}, None)


def descent(model, evaluator=None, lr=3e-3, optimizer=torch.optim.Adam, schedule=None, **options):
    if isinstance(optimizer, type):
        optimizer = optimizer(model.parameters(), lr=lr)
    pipeline = Pipeline(model, evaluator or Classification(10))
    return GradientDescent(
        pipeline, optimizer, scheduler=schedule and schedule(optimizer), **options
    )


def pretrained(model, x, y, steps=150):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.randint(len(x) * 4 // 5, (steps, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model


def initialised(model, init):
    for parameter in model.parameters():
        (init if parameter.ndim > 1 else nn.init.zeros_)(parameter)
    return model


def distilgpt2(adapt):
    """The pretrained model, after `adapt`, with a few lines of the manual."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    ids = AutoTokenizer.from_pretrained(name)(manual()[:2000], return_tensors="pt").input_ids
    batches = loader(ids[0, :192].view(-1, 12), size=2, collate_fn=_as_inputs)
    model = adapt(AutoModelForCausalLM.from_pretrained(name))
    return descent(model, LanguageModeling(), 1e-4, torch.optim.SGD), batches


def _as_inputs(examples):
    ids = torch.stack([example[0] for example in examples])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
