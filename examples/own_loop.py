"""A hand-written loop that borrows only Diagnostic, Aggregator and Pipeline, into TensorBoard."""

import options
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

from stoker import Aggregator, Diagnostic, Pipeline
from stoker.evaluation import Classification

args = options.parse("own-loop")
torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
train = DataLoader(TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels)), 32, True)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
pipeline, aggregator = Pipeline(model, Classification(10)), Aggregator()

# Without MainLoop, resuming is the script's job. This one redoes the epoch that was cut short.
saved, done = args.run_dir / "state.pt", 0
if saved.exists():
    done, weights, optimizer_state, random_state = torch.load(saved)
    model.load_state_dict(weights)
    optimizer.load_state_dict(optimizer_state)
    torch.set_rng_state(random_state)

with SummaryWriter(args.run_dir, purge_step=done + 1) as writer:
    for epoch in range(done + 1, 3 if args.quick else 21):
        aggregator.initialize()
        for batch in train:
            loss, diagnostics, _ = pipeline(batch)
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            aggregator.update(diagnostics, weight=pipeline.weight(batch))
            aggregator.update(Diagnostic({"info": {"gradient_norm": norm}}))
        means = aggregator.data.to("cpu")
        means.log(writer, epoch)
        writer.flush()
        state = (epoch, model.state_dict(), optimizer.state_dict(), torch.get_rng_state())
        torch.save(state, saved.with_suffix(".new"))
        saved.with_suffix(".new").replace(saved)
        print(f"Epoch {epoch}: training accuracy {means['metric']['accuracy']:.1%}")
