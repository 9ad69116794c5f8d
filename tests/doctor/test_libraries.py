"""What ordinary models and data sets hold does not make the doctor give up."""

import dataclasses
import enum
import logging
import re
import threading
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, random_split

from benchmarks.doctor import faults_conventions
from stoker import examine, fit, seed_everything
from stoker.evaluation import Classification

Mode = enum.Enum("Mode", "PLAIN")
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@dataclasses.dataclass(frozen=True)
class Settings:
    folder = Path("data")
    pattern = re.compile("a+")
    share = Fraction(1, 2)
    logger = logging.getLogger("settings")
    lock = threading.Lock()
    mode: Mode = Mode.PLAIN


def with_settings():
    settings = Settings()

    def evaluate(model, batch):
        with settings.lock:
            settings.logger.debug(settings.pattern.sub("", str(settings.folder / "a")))
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return loss * float(settings.share * settings.mode.value), {}, None

    return toys.descent(evaluator=evaluate), toys.loader(shuffle=True)


def with_torchmetrics():
    import torchmetrics

    metrics = torchmetrics.MetricCollection(
        [
            torchmetrics.Accuracy("multiclass", num_classes=3),
            torchmetrics.AUROC("multiclass", num_classes=3),
        ]
    )

    def evaluate(model, batch):
        metrics.update(scores := model(batch[0]), batch[1])
        return F.cross_entropy(scores, batch[1]), {}, None

    return toys.descent(evaluator=evaluate), toys.loader(shuffle=True)


def own_loss(model, batch):
    return model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss, {}, None


def texts():
    """A Hugging Face data set, with a tokenizer in its collator."""
    import datasets
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(20)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
    rows = [" ".join(map(str, row)) for row in np.random.randint(1, 20, (16, 6))]

    def collate(examples):
        return dict(tokenizer([x["text"] for x in examples], padding=True, return_tensors="pt"))

    return DataLoader(datasets.Dataset.from_dict({"text": rows}), 4, collate_fn=collate)


def llama():
    import transformers

    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=8))


def with_lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def t5():
    import transformers

    config = transformers.T5Config(
        vocab_size=20,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)


class Table(Dataset):
    def __init__(self):
        from sklearn.preprocessing import StandardScaler

        self.frame = pd.DataFrame(np.random.randn(400, 6))
        self.labels = [{"class": index % 3} for index in range(400)]
        self.scaler = StandardScaler().fit(self.frame.to_numpy())

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        row = self.scaler.transform(self.frame.iloc[[index]].to_numpy())[0]
        return torch.tensor(row).float(), self.labels[index]["class"]


class Files(Dataset):
    """Many names and a large vocabulary, of which each example needs one entry."""

    def __init__(self):
        self.names = [(str(index), index % 3) for index in range(140_000)]
        self.vocabulary = dict(self.names)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        name, label = self.names[index]
        return torch.randn(6) + self.vocabulary.get(name), label


def on(dataset):
    return lambda: (toys.descent(), DataLoader(dataset(), 8, shuffle=True))


SET_UPS = {
    "a list of examples": on(lambda: list(toys.dataset(400))),
    "long containers": on(Files),
    "a large split": on(lambda: random_split(toys.dataset(150_000), [0.9, 0.1])[0]),
    "settings": with_settings,
    "torchmetrics": with_torchmetrics,
    "llama": lambda: (toys.descent(llama(), own_loss), texts()),
    "lora": lambda: (toys.descent(with_lora(), own_loss), texts()),
    "t5": lambda: (toys.descent(t5(), own_loss), texts()),
    "pandas": lambda: (toys.descent(evaluator=Classification(3)), DataLoader(Table(), 4)),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_all_is_checked_and_nothing_changes(name):
    def run(doctor):
        seed_everything(0)
        algorithm, data = SET_UPS[name]()
        if doctor:
            assert examine(algorithm, data, data).unchecked == {}
        fit(algorithm, data, steps=3, doctor=doctor, progress=False)
        return algorithm.model

    assert toys.same_weights(run(True), run(False))


@pytest.mark.parametrize("pad", [0, 37])
def test_a_pad_may_share_its_frozen_embedding(pad):
    seed_everything(0)
    model = faults_conventions.tiny("LlamaForCausalLM", pad_token_id=pad)
    weight = model.get_input_embeddings().weight.requires_grad_(False)
    weight[0] = weight[1]
    run = faults_conventions.language_model(model, *faults_conventions.texts())
    codes = [found.code for found in examine(run.algorithm, run.train).findings]
    assert ("frozen-new-weights" in codes) == (pad != 0)
