"""Healthy runs that look suspicious. Most are examined thoroughly, and none may get a warning."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from benchmarks.doctor.cases import Run, fault, healthy
from benchmarks.doctor.data import (
    VOCABULARY,
    as_tokens,
    cancer,
    characters,
    diabetes,
    digits,
    fashion,
    loader,
    loaders,
    text,
)
from benchmarks.doctor.faults import Noisy, Stream, on_digits, on_fashion
from benchmarks.doctor.models import (
    GAN,
    VAE,
    ByHand,
    LoRA,
    Net,
    Writer,
    causal,
    cnn,
    descent,
    distilgpt2,
    initialised,
    mlp,
    pretrained,
    recurrent_writer,
    row_reader,
    scored_by,
    two_parts,
)
from stoker import Algorithm, linear_rampup
from stoker.evaluation import (
    Classification,
    LanguageModeling,
    Reconstruction,
    Regression,
    VariationalInference,
)
from stoker.extensions import Schedule

FULL = {"steps": 210, "thorough": True}
SHORT = {"steps": 60, "thorough": True}


@healthy
def long_run_to_convergence():
    return on_digits(descent(mlp(), lr=1e-2), steps=1500, thorough=True)


@healthy
def slow_plain_sgd():
    return on_digits(descent(mlp(), lr=0.01, optimizer=SGD), **FULL)


@healthy
def slow_start_of_a_deeper_model():
    return on_digits(descent(mlp(64, 64, 64, 10), lr=0.01, optimizer=SGD), steps=300)


@healthy
def batches_of_two():
    return Run(descent(mlp()), *loaders(*digits(), size=2), steps=1500, thorough=True)


@healthy
def frozen_backbone():
    model = pretrained(two_parts(), *digits())
    model.body.requires_grad_(False)
    model.head = nn.Linear(48, 10)
    return on_digits(descent(model), **FULL)


@healthy
def frozen_batch_norm():
    model = pretrained(cnn(nn.BatchNorm2d), *fashion(), steps=30)
    model[:6].requires_grad_(False).eval()
    return on_fashion(descent(model), **SHORT)


@healthy
def fine_tuning_a_converged_model():
    return on_digits(descent(pretrained(mlp(), *digits(), steps=300), lr=1e-5), **FULL)


@healthy
def lora_with_its_zero_matrix():
    model = pretrained(mlp(64, 48, 48, 10), *digits(), steps=10).requires_grad_(False)
    model[0], model[2], model[4] = (LoRA(model[index]) for index in (0, 2, 4))
    return on_digits(descent(model), **FULL)


@healthy
def ema_teacher_inside_the_model():
    def distil(model, batch):
        with torch.no_grad():
            for own, students in zip(
                model.teacher.parameters(), model.student.parameters(), strict=True
            ):
                own.lerp_(students, 0.05)
            aim = model.teacher(batch[0])
        logits = model(batch[0] + 0.1 * torch.randn_like(batch[0]))
        return F.cross_entropy(logits, batch[1]) + 0.1 * F.mse_loss(logits, aim), {}, None

    student = mlp()
    model = Net(lambda m, x: m.student(x), student=student, teacher=copy.deepcopy(student))
    return Run(descent(model, distil), loader(*digits()), **FULL)


class TwoOptimizers(Algorithm):
    def __init__(self):
        self.model = two_parts()
        self.optimizers = [
            Adam(self.model.body.parameters()),
            SGD(self.model.head.parameters(), 0.1),
        ]

    def process_batch(self, batch):
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach(), {}, None


@healthy
def two_optimizers():
    return Run(TwoOptimizers(), loader(*digits()), **FULL)


@healthy
def algorithm_by_hand():
    model = cnn(nn.BatchNorm2d)
    return Run(ByHand(model, SGD(model.parameters(), 0.05, 0.9)), loader(*fashion()), **SHORT)


@healthy
def unrouted_experts():
    def run(m, x):
        odds, choice = (m.gate(x) - 9 * (torch.arange(4) == 3)).softmax(1).max(1)
        logits = x.new_zeros(len(x), 10)
        for index, expert in enumerate(m.experts):
            if (rows := choice == index).any():
                logits[rows] = odds[rows, None] * expert(x[rows])
        return logits

    experts = nn.ModuleList(mlp(64, 16, 10) for _ in range(4))
    return on_digits(descent(Net(run, gate=nn.Linear(64, 4), experts=experts)), **SHORT)


@healthy
def gan():
    return Run(GAN(), loader(*digits()), steps=400, thorough=True)


@healthy
def gan_with_gradient_penalty():
    return Run(GAN(penalty=1.0), loader(*digits()), **FULL)


@healthy
def lazy_layers():
    return on_digits(
        descent(nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.LazyLinear(10))), **SHORT
    )


@healthy
def log_softmax_before_cross_entropy():
    return on_digits(descent(mlp().append(nn.LogSoftmax(1))), **SHORT)


@healthy
def probabilities_into_bce():
    model = mlp(30, 16, 1).extend([nn.Sigmoid(), nn.Flatten(0)])
    return Run(descent(model, scored_by(nn.BCELoss())), *loaders(*cancer()), **FULL)


@healthy
def contrastive_with_in_batch_negatives():
    def run(m, x):
        top, bottom = F.normalize(m.top(x[:, :32])), F.normalize(m.bottom(x[:, 32:]))
        return 10 * top @ bottom.T

    loss = scored_by(lambda scores, _: F.cross_entropy(scores, torch.arange(len(scores))))
    model = Net(run, top=mlp(32, 32, 16), bottom=mlp(32, 32, 16))
    return Run(descent(model, loss), loader(*digits()), **FULL)


@healthy
def pairwise_ranking():
    def loss(scores, target):
        return F.softplus(-(scores - scores.T) * (target[:, None] - target).sign()).mean()

    return Run(descent(mlp(10, 16, 1), scored_by(loss)), loader(*diabetes()), **FULL)


@healthy
def batch_norm_after_biases():
    return on_fashion(descent(cnn(nn.BatchNorm2d)), **FULL)


@healthy
def batch_norm_without_running_statistics():
    return on_fashion(descent(cnn(lambda n: nn.BatchNorm2d(n, track_running_stats=False))))


@healthy
def lstm_classifier():
    return on_digits(
        descent(row_reader(batch_first=True, num_layers=2, dropout=0.2), lr=1e-2), **SHORT
    )


@healthy
def time_first_lstm():
    def evaluate(model, ids):
        return F.cross_entropy(model(ids[:-1]).flatten(0, 1), ids[1:].flatten()), {}, None

    batches = [rows.T.contiguous() for rows in characters().split(16)]
    return Run(descent(recurrent_writer(), evaluate), batches, steps=60)


@healthy
def causal_transformer():
    return Run(descent(Writer(), LanguageModeling()), text(size=8), **SHORT)


@healthy
def prompts_masked():
    def collate(examples):
        batch = as_tokens(examples)
        batch["labels"][:, :14] = -100
        return batch

    return Run(
        descent(Writer(norm_first=True), LanguageModeling()), text(collate=collate), steps=20
    )


@healthy
def masked_language_model():
    def evaluate(model, batch):
        hidden = torch.rand(batch[0].shape) < 0.2
        logits = model(batch[0].masked_fill(hidden, VOCABULARY - 1)).transpose(1, 2)
        return F.cross_entropy(logits, batch[0].masked_fill(~hidden, -100)), {}, None

    return Run(
        descent(Writer(lambda length: None), evaluate), loader(characters(), size=16), steps=60
    )


@healthy
def stock_encoder_and_decoder():
    def run(m, source, target, mask):
        return m.head(m.core(m.embed(source), m.embed(target), tgt_mask=mask))

    def evaluate(model, batch):
        source, target = batch[0][:, :8], batch[0][:, 8:]
        logits = model(source, target[:, :-1], causal(8))
        return F.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten()), {}, None

    core = nn.Transformer(32, 4, 2, 2, 48, batch_first=True)
    model = Net(run, embed=nn.Embedding(VOCABULARY, 32), core=core, head=nn.Linear(32, VOCABULARY))
    return Run(descent(model, evaluate), loader(characters(), size=8), steps=25)


@healthy
def distilgpt2_fine_tuned():
    return Run(*distilgpt2(lambda model: model.train()), steps=2)


@healthy
def distilgpt2_with_lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1)
    return Run(*distilgpt2(lambda model: get_peft_model(model, config).train()), steps=2)


@healthy
def soft_and_smoothed_labels():
    x, y = digits()
    soft = 0.8 * F.one_hot(y) + 0.02
    return Run(descent(mlp(), Classification(10, label_smoothing=0.2)), *loaders(x, soft), **FULL)


@healthy
def mixup_in_the_evaluator():
    def evaluate(model, batch):
        (x, y), order, share = batch, torch.randperm(len(batch[0])), torch.rand(())
        logits = model(share * x + (1 - share) * x[order])
        loss = share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])
        return loss, {}, None

    return Run(descent(mlp(), evaluate), loader(*digits()), **FULL)


@healthy
def normalisation_inside_the_model():
    x, y = fashion()
    return Run(descent(Net(lambda m, x: m.net(x / 255), net=cnn())), *loaders(255 * x, y), **SHORT)


@healthy
def missing_values_filled_inside():
    x, y = digits()
    x[torch.rand(x.shape) < 0.05] = torch.nan
    return Run(descent(Net(lambda m, x: m.net(x.nan_to_num()), net=mlp())), *loaders(x, y), **SHORT)


@healthy
def vae_with_annealed_beta():
    evaluator = VariationalInference("bernoulli")
    anneal = Schedule(evaluator, "beta", lambda step: linear_rampup(step, 150))
    return on_digits(descent(VAE(), evaluator), extensions=[anneal], **FULL)


@healthy
def denoising_autoencoder():
    model = mlp(64, 32, 64).append(nn.Sigmoid())
    return on_digits(descent(model, Reconstruction(lambda x: F.dropout(x, 0.2))), **FULL)


@healthy
def summed_loss():
    loss = scored_by(nn.CrossEntropyLoss(reduction="sum"))
    return Run(descent(mlp(), loss), *loaders(*digits(), size=200), **SHORT)


@healthy
def zero_gates_and_zero_head():
    def run(m, x):
        x = m.body(x)
        for gate, block in zip(m.gates, m.blocks, strict=True):
            x = x + gate * block(x)
        return m.head(x)

    blocks = nn.ModuleList(mlp(48, 24, 48) for _ in range(5))
    model = two_parts(run, blocks=blocks, gates=nn.Parameter(torch.zeros(5)))
    initialised(model.head, nn.init.zeros_)
    return on_digits(descent(model), **SHORT)


@healthy
def deep_with_kaiming_weights():
    model = initialised(mlp(64, *[48] * 12, 10), nn.init.kaiming_normal_)
    return on_digits(descent(model, lr=1e-3), **SHORT)


@healthy
def shuffled_beforehand():
    return Run(descent(mlp()), *loaders(*digits(), shuffle=False), **SHORT)


@healthy
def rare_class_in_fixed_order():
    x, y = digits()
    rare = ((y == 3) & (torch.arange(len(y)) % 3 == 0)).long()
    return Run(descent(mlp(64, 32, 2), Classification(2)), *loaders(x, rare, shuffle=False), **FULL)


@healthy
def augmentation_in_training_only():
    def augment(examples):
        x, y = torch.utils.data.default_collate(examples)
        return x * (0.6 + 0.8 * torch.rand(len(x), 1, 1, 1)) + 0.2 * torch.randn_like(x), y

    return Run(descent(cnn()), *loaders(*fashion(), collate_fn=augment), **SHORT)


@healthy
def warm_restarts():
    def schedule(optimizer):
        return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 60)

    return on_digits(descent(mlp(), lr=3e-2, schedule=schedule), **FULL)


@healthy
def one_cycle():
    return on_digits(
        descent(mlp(), schedule=lambda o: lr_scheduler.OneCycleLR(o, 0.03, 210)), **FULL
    )


@healthy
def long_warm_up_then_cosine():
    def schedule(optimizer):
        warm = lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=100)
        cool = lr_scheduler.CosineAnnealingLR(optimizer, 110)
        return lr_scheduler.SequentialLR(optimizer, [warm, cool], [100])

    return on_digits(descent(mlp(), schedule=schedule), **FULL)


@healthy
def a_few_natural_duplicates():
    x, y = digits()
    x[-6:], y[-6:] = x[:6], y[:6]
    return Run(descent(mlp()), *loaders(x, y), thorough=True)


@healthy
def sampling_with_replacement():
    data = TensorDataset(*(one[:200] for one in digits()))
    sampler = RandomSampler(data, replacement=True, num_samples=1000)
    return Run(descent(mlp()), DataLoader(data, 32, sampler=sampler), **SHORT)


@healthy
def workers_with_their_own_parts():
    return Run(descent(mlp()), DataLoader(Stream(sharded=True), 32, num_workers=2), thorough=True)


@healthy
def workers_with_global_randomness():
    return Run(descent(mlp()), DataLoader(Noisy(torch.randn), 32, num_workers=2), thorough=True)


@healthy
def one_shot_stream():
    return Run(descent(mlp()), iter(loader(*digits(), size=16)), **SHORT)


@healthy
def noisy_regression():
    return Run(
        descent(mlp(10, 8, 1), Regression(), 1e-3),
        *loaders(*diabetes(), size=8),
        steps=600,
        thorough=True,
    )


@healthy
def tiny_noisy_validation_set():
    x, y = digits()
    return Run(
        descent(mlp(), lr=1e-2), loader(x[:1400], y[:1400]), loader(x[-12:], y[-12:]), steps=800
    )


@healthy
def fp16_with_its_scaler():
    return on_digits(descent(mlp(64, 48, 48, 10), precision="fp16"), **SHORT)


@healthy
def bfloat16_with_unused_rows():
    return Run(descent(Writer().bfloat16(), LanguageModeling(), 1e-2), text(size=4), steps=15)


@healthy
def micro_batches():
    return on_fashion(descent(cnn(), micro_batch_size=8), steps=20, thorough=True)


@fault(None, processes=2)
def batch_norm_on_two_processes():
    return on_fashion(descent(cnn(nn.BatchNorm2d)), steps=55)
