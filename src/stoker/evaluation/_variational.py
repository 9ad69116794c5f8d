"""The evidence lower bound of a variational autoencoder."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution

from stoker._diagnostics.diagnostic import Diagnostic
from stoker._errors import InvalidTypeError, InvalidValueError, require_count
from stoker.evaluation._evaluator import Evaluator, Result, describe, input_alone

_LIKELIHOODS: dict[Any, Callable[[Any], Distribution]] = {
    # Validation is off, so that grey levels between 0 and 1 are allowed.
    "bernoulli": lambda logits: distributions.Bernoulli(logits=logits, validate_args=False),
    "normal": lambda mean: distributions.Normal(mean, 1.0, validate_args=False),
}
_LIKELIHOODS[distributions.Bernoulli] = _LIKELIHOODS["bernoulli"]
_LIKELIHOODS[distributions.Normal] = _LIKELIHOODS["normal"]


class VariationalInference(Evaluator):
    """The loss of a variational autoencoder (VAE): `nll + beta * kl`, in nats per example.

    Batches are `input` or `(input, ...)`. The model returns `(decoded, z, posterior)`, `(decoded,
    z, posterior, prior)`, or a mapping with those names. Here `z` is `posterior.rsample()`, and
    `decoded` is the decoder's output for `z`. The prior defaults to the standard normal.

    The evaluator reports `loss/nll`, `loss/kl` and `loss/elbo`, all without `beta` and `free_bits`.
    The ELBO is the lower bound on log p(x), so higher is better.

    Args:
        likelihood: `"bernoulli"` (`decoded` holds logits), `"normal"` (`decoded` is the mean, with
            variance 1), or a function from `decoded` to a torch distribution.
        beta: The weight of the KL term. You can anneal it with `Schedule`.
        free_bits: The KL of each latent dimension counts as at least this many nats, in each
            example.
        iw_samples: With k > 1, the loss and `loss/elbo` use the importance-weighted bound log (1/k)
            Σ p(x, zᵢ) / q(zᵢ | x), from k forward passes.
    """

    def __init__(
        self,
        likelihood: str | Callable[[Any], Distribution],
        beta: float = 1.0,
        free_bits: float = 0.0,
        iw_samples: int = 1,
    ) -> None:
        known = likelihood in _LIKELIHOODS if isinstance(likelihood, str) else callable(likelihood)
        if not known:
            raise InvalidValueError(
                "likelihood must be 'bernoulli', 'normal', or a function from the decoder's "
                f"output to a torch distribution, not {likelihood!r}."
            )
        if not (beta >= 0 and free_bits >= 0):
            raise InvalidValueError(
                f"beta ({beta}) and free_bits ({free_bits}) cannot be negative."
            )
        self.iw_samples = require_count("iw_samples", iw_samples)
        if free_bits and iw_samples > 1:
            raise InvalidValueError(
                "The importance-weighted bound has no KL term for free_bits to act on. "
                "Use one or the other."
            )
        self.likelihood = likelihood
        self.beta = beta
        self.free_bits = free_bits

    def __call__(self, model: nn.Module, batch: Any, **kwargs: Any) -> Result:
        x = input_alone(self, batch)
        outputs = [model(x, **kwargs) for _ in range(self.iw_samples)]
        draws = [_unpack(output) for output in outputs]
        nlls = torch.stack([self._nll(decoded, x) for decoded, *_ in draws])
        nll, kl_by_dimension = nlls.mean(0), _kl(*draws[0][1:])
        kl = _each_example(kl_by_dimension)
        if self.iw_samples == 1:
            charged = kl
            if self.free_bits:
                charged = _each_example(kl_by_dimension.clamp(min=self.free_bits))
            loss, elbo = nll + self.beta * charged, -(nll + kl)
        else:
            ratios = torch.stack([_log_ratio(z, q, p) for _, z, q, p in draws])
            log_k = math.log(self.iw_samples)
            loss = log_k - (-nlls - self.beta * ratios).logsumexp(0)
            elbo = (-nlls - ratios).logsumexp(0) - log_k
        return loss.mean(), Diagnostic({"loss": {"nll": nll, "kl": kl, "elbo": elbo}}), outputs[0]

    def metric_inputs(self, batch: Any, output: Any) -> tuple[Any, ...]:
        """Return the mean of the likelihood, and the input."""
        return self._distribution(_unpack(output)[0]).mean, input_alone(self, batch)

    def _distribution(self, decoded: Any) -> Distribution:
        likelihood: Any = self.likelihood
        return _LIKELIHOODS.get(likelihood, likelihood)(decoded)

    def _nll(self, decoded: Any, x: Tensor) -> Tensor:
        distribution = self._distribution(decoded)
        shape = distribution.batch_shape + distribution.event_shape
        if shape != x.shape:
            raise InvalidValueError(
                f"The likelihood is over the shape {tuple(shape)}, but the input has "
                f"{tuple(x.shape)}. Reshape the decoder's output to match."
            )
        return -_each_example(distribution.log_prob(x))


def _unpack(output: Any) -> tuple[Any, Tensor, Distribution, Distribution]:
    parts = output
    if isinstance(output, Mapping):
        parts = [output.get(name) for name in ("decoded", "z", "posterior", "prior")]
    if isinstance(parts, tuple | list) and len(parts) in (3, 4):
        decoded, z, posterior, prior = (*parts, None)[:4]
        if isinstance(z, Tensor) and isinstance(posterior, Distribution):
            if prior is None:
                prior = distributions.Normal(torch.zeros_like(z), 1.0, validate_args=False)
                if isinstance(posterior, distributions.MultivariateNormal):
                    prior = distributions.Independent(prior, 1)
            return decoded, z, _by_dimension(posterior, prior), _by_dimension(prior, posterior)
    raise InvalidTypeError(
        "VariationalInference needs the model to return (decoded, z, posterior), where posterior "
        f"is a torch distribution and z its rsample(), not {describe(output)} of other things."
    )


def _by_dimension(distribution: Distribution, other: Distribution) -> Distribution:
    """Without `Independent`, where both can do without, so that free bits see each dimension."""
    separable = isinstance(other, distributions.Independent) or not other.event_shape
    if isinstance(distribution, distributions.Independent) and separable:
        return distribution.base_dist
    return distribution


def _kl(z: Tensor, posterior: Distribution, prior: Distribution) -> Tensor:
    try:
        return distributions.kl_divergence(posterior, prior)
    except NotImplementedError:  # There is no closed form, so estimate it from the sample.
        q, p = posterior.log_prob(z), prior.log_prob(z)
        return q - p if q.shape == p.shape else _each_example(q) - _each_example(p)


def _log_ratio(z: Tensor, posterior: Distribution, prior: Distribution) -> Tensor:
    return _each_example(posterior.log_prob(z)) - _each_example(prior.log_prob(z))


def _each_example(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).sum(1)
