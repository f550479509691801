"""Finds the mean cross-entropies and masked means in a loss, and how many items each is of.

Autograd keeps that number for the backward pass: the total weight of the labels that count.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Node = Any  # Of autograd's graph.

NODES_MAX = 1024
_NONE, _MEAN, _SUM = range(3)  # at::Reduction
_NLL = {"NllLossBackward0", "NllLoss2DBackward0"}
_COMPILED = "CompiledFunctionBackward"
# They only scale, add up or move their inputs.
_LINEAR = {
    *("Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "Stack", "Cat", "ToCopy", "Clone"),
    *("Alias", "View", "Squeeze", "Unsqueeze", "Expand", "_ToTorchTensor", "Redistribute"),
}
_ELEMENTWISE_LOSSES = {
    *("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits")
}
# What `label_smoothing` adds to the negative log-likelihood, from the top down.
_SMOOTHING = ["Mul", "Div", "Sum"]


class Term(NamedTuple):
    node: Node
    output: int
    total_weight: Any  # A tensor or a number.
    labels: int  # The length of its targets' first axis, or 0 where that is not known.

    @property
    def items(self) -> float:
        total = self.total_weight
        return float(total.full_tensor() if hasattr(total, "full_tensor") else total)

    def scale(self, factor: float) -> Any:
        """Multiplies its gradient, until the handle that it returns is removed."""

        def hook(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(
                each * factor if number == self.output and each is not None else each
                for number, each in enumerate(gradients)
            )

        if not factor and self.node.name() != _COMPILED:
            return self.node.register_hook(_zeros)
        return self.node.register_prehook(hook)


def terms_of(loss: Any, samples: int, *, masked: bool = False) -> list[Term]:
    """Empty for a loss that is a mean over its samples. With `masked`, not only cross-entropies."""

    def items_of(node: Node) -> float | None:
        if _kind(node) == "Div":
            return _items_of_quotient(node, samples, masked)
        return _items_of_selection(node, masked)

    terms = list(_terms(loss.grad_fn, loss.output_nr, functools.cache(items_of)))
    one_for_each_sample = len(terms) == samples and any(term.labels % samples for term in terms)
    return [] if one_for_each_sample else terms


def silence(loss: Any) -> list[Any]:
    """Has it give zero gradients, also where it is 0 / 0. Returns the handles of the hooks."""
    nodes = [node for node, _ in _walk(loss.grad_fn, loss.output_nr, _is_linear)]
    return [node.register_hook(_zeros) for node in nodes if _is_linear(node) or _is_loss(node)]


def _zeros(gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
    return tuple(each if each is None else torch.zeros_like(each) for each in gradients)


def _terms(root: Node, output: int, items_of: Callable[[Node], float | None]) -> Iterator[Term]:
    def descends(node: Node) -> bool:
        is_term = _smoothed(node) or _is_product(node) or items_of(node) is not None
        return _is_linear(node) and not is_term

    for node, number in _walk(root, output, descends):
        if nll := (node if node.name() in _NLL else _smoothed(node)):
            if nll._saved_reduction == _MEAN:
                shape = nll._saved_target.shape
                yield Term(node, number, nll._saved_total_weight, shape[0] if shape else 1)
        elif (items := items_of(node)) is not None:
            yield Term(node, number, items, 0)
        elif node.name() == _COMPILED and not node._input_metadata[number].shape:
            if places := _total_weights(node._forward_cls):
                saved = node.saved_tensors
                yield Term(node, number, max((saved[i] for i in places), key=float), 0)
        elif _is_product(node) and _is_small(node):
            # With a learned weight, whose gradient is the loss's value and so counts alike.
            inner = [
                term for edge in node.next_functions for term in _terms(edge[0], edge[1], items_of)
            ]
            if len(inner) == 1:
                yield inner[0]._replace(node=node, output=0)


def _items_of_quotient(node: Node, samples: int, masked: bool) -> float | None:
    """For `sum / count`, written out.

    Whether it is a term follows from the graph alone, so that all ranks agree on it. One whose
    divisor is not the count of its labels or of its mask goes by samples.
    """
    divisions = []
    while _kind(node) == "Div" and _is_linear(node):
        divisions.append(node)
        node = _input_of(node)
    if not divisions or node is None or any(each._input_metadata[0].shape for each in divisions):
        return None
    summed = _input_of(node) if _kind(node) == "Sum" else None
    if node.name() in _NLL and node._saved_reduction == _SUM:
        counts = [float(node._saved_total_weight)]
    elif summed is not None and summed.name() in _NLL and summed._saved_reduction == _NONE:
        counts = [float((summed._saved_target != _ignored_by(summed)).sum())]
    elif masked and _kind(summed) == "Mul" and not _is_product(summed):
        counts = _counts_of_mask(summed, samples)
    else:
        return None
    divisor = float(divisions[-1]._saved_other)
    whole = math.prod(float(each._saved_other) for each in divisions)
    # A count of 0 is often clamped, or has a small number added.
    matches = any(
        math.isclose(x, n, rel_tol=1e-6, abs_tol=1e-3) for x in (divisor, whole) for n in counts
    )
    return counts[0] if matches or (counts and not counts[0] and divisor <= 1) else samples


def _ignored_by(nll: Node) -> int:
    index: int = nll._saved_ignore_index
    return index - (1 << 64) if index >= 1 << 63 else index


def _counts_of_mask(product: Node, samples: int) -> list[float]:
    """As the mask has it, and as it is broadcast. Empty for a factor that is no mask of a batch."""
    mask = product._saved_other if product.next_functions[0][0] else product._saved_self
    if not isinstance(mask, torch.Tensor) or not mask.dim() or len(mask) % samples:
        return []
    count = float(mask.sum(dtype=torch.float64))
    return [count, count * math.prod(product._input_metadata[0].shape) / max(mask.numel(), 1)]


def _items_of_selection(node: Node, masked: bool) -> float | None:
    """For a mean over `x[mask]`."""
    is_mean = node.name() == "MeanBackward0" or (
        _kind(node) in _ELEMENTWISE_LOSSES and node._saved_reduction == _MEAN
    )
    if not is_mean or _kind(selection := _input_of(node)) != "Index":
        return None
    source = _input_of(selection)
    while _kind(source) == "View":
        source = _input_of(source)
    by_mask = any(
        each is not None and each.dtype == torch.bool for each in selection._saved_indices
    )
    if by_mask and (masked or source.name() in _NLL):
        return float(math.prod(selection._input_metadata[0].shape))
    return None


def _input_of(node: Node) -> Node:
    return node.next_functions[0][0]


def _walk(root: Node, output: int, descends: Any) -> Iterator[tuple[Node, int]]:
    stack, seen = [(root, output)], set[tuple[Node, int]]()
    while stack and len(seen) < NODES_MAX:
        if (edge := stack.pop())[0] is not None and edge not in seen:
            seen.add(edge)
            yield edge
            if descends(edge[0]):
                stack.extend(reversed(edge[0].next_functions))


def _kind(node: Node) -> str:
    return "" if node is None else node.name().partition("Backward")[0]


def _is_small(node: Node) -> bool:
    """Losses may be stacked, but a network's activations are not worth a walk."""
    shape = node._input_metadata[0].shape
    return len(shape) <= 1 and math.prod(shape) <= NODES_MAX


def _is_linear(node: Node) -> bool:
    kind = _kind(node)
    is_quotient = kind == "Div" and any(edge[0] for edge in node.next_functions[1:])
    return kind in _LINEAR and not is_quotient and _is_small(node)


def _is_product(node: Node) -> bool:
    return _kind(node) == "Mul" and sum(edge[0] is not None for edge in node.next_functions) == 2


def _is_loss(node: Node) -> bool:
    return node.name() in _NLL or node.name() == _COMPILED


def _smoothed(node: Node) -> Node | None:
    """The likelihood's node, if this one is a cross-entropy with label smoothing."""
    if _kind(node) != "Add" or len(node.next_functions) != 2:
        return None
    (first, _), (second, _) = node.next_functions
    if _kind(first) != "Mul" or (nll := first.next_functions[0][0]) is None:
        return None
    for kind in _SMOOTHING:
        if _kind(second) != kind:
            return None
        second = second.next_functions[0][0]
    return nll if nll.name() in _NLL and _kind(second) in ("MaskedFill", "Neg") else None


@functools.lru_cache(maxsize=64)
def _total_weights(function: Any) -> list[int]:
    """Which of the tensors that a compiled region saves are a mean cross-entropy's total weight."""
    info = function._lazy_backward_info
    module = info.bw_module if hasattr(info, "bw_module") else info.bw_module_fn()
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    saved = inputs[function.num_symints_saved_for_bw :]
    return [number for number, node in enumerate(saved) if any(_uses_total(node))]


def _uses_total(node: Any) -> Iterator[bool]:
    """By the graph's shape alone, since one that comes from the compiler's cache has no origins."""
    for user in node.users:
        if _operation(user).startswith("nll_loss"):
            yield user.args[4] == _MEAN and user.args[-1] is node
        elif _operation(user) == "div" and user.args[1] is node:
            yield _goes_to_labels(user)


def _goes_to_labels(gradient: Any) -> bool:
    """The decomposed backward pass ends in `where(target != ignore_index, gradient, 0)`."""
    weighted = [user for user in gradient.users if _operation(user) == "mul"]  # By class.
    return any(
        _operation(user) == "where"
        and user.args[1] is each
        and user.args[0].name.partition("_")[0] == "ne"
        for each in (gradient, *weighted)
        for user in each.users
    )


def _operation(node: Any) -> str:
    return str(node.target).removeprefix("aten.").partition(".")[0]
