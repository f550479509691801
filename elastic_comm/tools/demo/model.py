"""A byte-level language model whose training does not depend on who computes what.

Floating-point sums change with their order, and so with the size of the group. Here each step has
the same micro-batches at any size, and the gradient of each is rounded to 64-bit fixed point before
it is added to another. Integer sums are exact, so every run ends with the same bits.

`xp` is NumPy or CuPy.
"""

import math
from types import ModuleType
from typing import Any

import numpy as np

Array = Any

SYMBOLS = 256
CONTEXT = 8  # Bytes from which the next one is predicted.
EMBEDDING = 16
HIDDEN = 128
MICRO_BATCHES = 6
MICRO_BATCH_SIZE = 64
FIXED_POINT_ONE = 2.0**32
SHAPES = {
    "embedding": (SYMBOLS, EMBEDDING),
    "hidden": (CONTEXT * EMBEDDING, HIDDEN),
    "hidden_bias": (HIDDEN,),
    "output": (HIDDEN, SYMBOLS),
    "output_bias": (SYMBOLS,),
}
PARAMETERS = sum(map(math.prod, SHAPES.values()))
LEARNING_RATE = 0.01
DECAY_STEPS = 200
BETAS = (0.9, 0.99)


def _layers(flat: Array) -> dict[str, Array]:
    views, start = {}, 0
    for name, shape in SHAPES.items():
        views[name] = flat[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return views


def _initial_weights() -> Array:
    weights = np.zeros(PARAMETERS, np.float32)
    layers, random = _layers(weights), np.random.default_rng(0)
    for name, scale in (("embedding", 1.0), ("hidden", 0.1), ("output", 0.01)):
        layers[name][...] = random.normal(0, scale, SHAPES[name])
    return weights


def _forward(xp: ModuleType, weights: Array, contexts: Array) -> tuple[Array, Array, Array]:
    """Both layers' inputs, and the log probabilities of the next byte."""
    layers = _layers(weights)
    inputs = layers["embedding"][contexts].reshape(len(contexts), -1)
    hidden = xp.maximum(inputs @ layers["hidden"] + layers["hidden_bias"], 0)
    logits = hidden @ layers["output"] + layers["output_bias"]
    logits -= logits.max(axis=1, keepdims=True)
    return inputs, hidden, logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))


class Model:
    """An embedding and one hidden layer, trained by Adam."""

    def __init__(self, xp: ModuleType, text: bytes) -> None:
        self._xp = xp
        self._text = np.frombuffer(text, np.uint8)
        self._one_hot = xp.asarray(np.eye(SYMBOLS, dtype=np.float32))
        weights = xp.asarray(_initial_weights())
        self.state = {
            "weights": weights,
            "mean": xp.zeros_like(weights),
            "variance": xp.zeros_like(weights),
        }

    def totals(self, step: int, share: slice) -> Array:
        """The gradient and, last, the loss, in fixed point, summed over some micro-batches."""
        xp = self._xp
        shape = (MICRO_BATCHES, MICRO_BATCH_SIZE, 1)
        starts = np.random.default_rng(step).integers(len(self._text) - CONTEXT, size=shape)
        totals = xp.zeros(PARAMETERS + 1, np.int64)
        for windows in self._text[starts[share] + np.arange(CONTEXT + 1)]:
            exact = self._gradient_and_loss(xp.asarray(windows.astype(np.int64)))
            totals += (exact * FIXED_POINT_ONE).astype(np.int64)
        return totals

    def update(self, step: int, totals: Array) -> float:
        """Applies the totals of all of a step's micro-batches. Returns the loss in bits a byte."""
        averages = totals.astype(np.float32) / (FIXED_POINT_ONE * MICRO_BATCHES * MICRO_BATCH_SIZE)
        gradient = averages[:-1]
        weights, mean, variance = (self.state[name] for name in ("weights", "mean", "variance"))
        mean += (1 - BETAS[0]) * (gradient - mean)
        # The constant keeps out denormal numbers, which are slow, and division by zero.
        variance += (1 - BETAS[1]) * (gradient * gradient + 1e-16 - variance)
        mean_bias, variance_bias = (1 - beta ** (step + 1) for beta in BETAS)
        rate = LEARNING_RATE / (1 + step / DECAY_STEPS) * math.sqrt(variance_bias) / mean_bias
        weights -= rate * mean / self._xp.sqrt(variance)
        return float(averages[-1]) / math.log(2)

    def _gradient_and_loss(self, windows: Array) -> Array:
        xp, layers = self._xp, _layers(self.state["weights"])
        contexts, targets = windows[:, :-1], self._one_hot[windows[:, -1]]
        inputs, hidden, log_probabilities = _forward(xp, self.state["weights"], contexts)
        d_logits = xp.exp(log_probabilities) - targets
        d_hidden = (d_logits @ layers["output"].T) * (hidden > 0)
        d_inputs = (d_hidden @ layers["hidden"].T).reshape(-1, EMBEDDING)
        gradients = {
            # A product, since a scatter on the GPU adds with atomics, in no fixed order.
            "embedding": self._one_hot[contexts.ravel()].T @ d_inputs,
            "hidden": inputs.T @ d_hidden,
            "hidden_bias": d_hidden.sum(axis=0),
            "output": hidden.T @ d_logits,
            "output_bias": d_logits.sum(axis=0),
        }
        loss = -(log_probabilities * targets).sum()
        return xp.concatenate([*(gradients[name].ravel() for name in SHAPES), loss.reshape(1)])


def sample(weights: Array, prompt: bytes, length: int, temperature: float = 0.5) -> bytes:
    """Continues the last `CONTEXT` bytes of `prompt`."""
    random, text = np.random.default_rng(0), list(prompt)
    for _ in range(length):
        log_probabilities = _forward(np, weights, np.array([text[-CONTEXT:]]))[2][0]
        text.append(int(np.argmax(log_probabilities / temperature + random.gumbel(size=SYMBOLS))))
    return bytes(text[len(prompt) :])
