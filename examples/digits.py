import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from stoker import GradientDescent, Pipeline, fit, seed_everything
from stoker.evaluation import Classification

seed_everything(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
train_set, valid_set = random_split(digits, [0.8, 0.2])
train = DataLoader(train_set, batch_size=8, shuffle=True)
valid = DataLoader(valid_set, batch_size=256)

model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Dropout(0.3), nn.Linear(512, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

algorithm = GradientDescent(Pipeline(model, Classification(categories=10)), optimizer)
log = fit(algorithm, train, valid, epochs=30, run_dir="runs/digits")
print(f"Validation accuracy: {log.last('valid/metric/accuracy'):.1%}")
