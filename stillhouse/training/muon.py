"""The optimizer for stacked parameters: Muon for hidden weight matrices, Adam for the rest.

torch.optim does not fit: it has one learning rate for each tensor, where a stacked tensor needs
one for each member, and its Muon orthogonalizes one matrix at a time.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stillhouse.models.devices import DeviceContext

ADAM_BETA2 = 0.99  # beta1 is Muon's momentum
ADAM_EPSILON = 1e-8
ADAM_LR_RATIO = 0.1  # Adam's learning rate as a fraction of Muon's
NEWTON_SCHULZ_ITERATIONS = 3  # the usual 5 train no better here
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of x, x³ and x⁵
MIN_BLOCK_ROWS = 32
MAX_BLOCK_ROWS = 128


def orthogonalize(matrix_batches: Sequence[Tensor]) -> list[Tensor]:
    """Move the singular values of each matrix towards 1 by Newton-Schulz iteration.

    The iteration runs on the small Gram matrices, batched by size, so each full matrix takes part
    in only two products.

    Args:
        matrix_batches: Tensors of shape matrices×rows×columns. Their shapes may differ.
    """
    wide_batches = [batch.mT if _is_tall(batch) else batch for batch in matrix_batches]
    for row_count in {batch.shape[1] for batch in wide_batches}:
        group = {i: batch for i, batch in enumerate(wide_batches) if batch.shape[1] == row_count}
        grams = torch.cat([batch.bmm(batch.mT).float() for batch in group.values()])
        matrix_counts = [len(batch) for batch in group.values()]
        inverse_roots = _approximate_inverse_sqrt(grams).split(matrix_counts)
        for (index, batch), inverse_root in zip(group.items(), inverse_roots, strict=True):
            wide_batches[index] = inverse_root.to(batch.dtype).bmm(batch)
    return [
        result.mT if _is_tall(original) else result
        for original, result in zip(matrix_batches, wide_batches, strict=True)
    ]


def _is_tall(batch: Tensor) -> bool:
    return batch.shape[1] > batch.shape[2]


def _approximate_inverse_sqrt(gram: Tensor) -> Tensor:
    """Approximate gram^(-1/2) for a batch of Gram matrices. Overwrites `gram`."""
    # The Frobenius norm bounds the eigenvalues. The square of the epsilon still fits in float32.
    norm = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True) + 1e-18
    factor = _evaluate_polynomial(gram.div_(norm))
    product = factor * norm.rsqrt()
    for _ in range(NEWTON_SCHULZ_ITERATIONS - 1):
        gram = factor.bmm(gram).bmm(factor)
        factor = _evaluate_polynomial(gram)
        product = factor.bmm(product)
    return product


def _evaluate_polynomial(gram: Tensor) -> Tensor:
    """Return a·I + b·gram + c·gram², for the Newton-Schulz coefficients a, b and c."""
    constant, linear, quadratic = NEWTON_SCHULZ_COEFFICIENTS
    result = torch.baddbmm(gram, gram, gram, beta=linear, alpha=quadratic)
    result.diagonal(dim1=1, dim2=2).add_(constant)
    return result


def select_block_rows(row_count: int) -> int:
    """Return how many rows are orthogonalized together: a divisor of `row_count`.

    Orthogonalizing a large layer in blocks of rows trains as well and costs far less.
    """
    for block_rows in range(MAX_BLOCK_ROWS, MIN_BLOCK_ROWS - 1, -1):
        if row_count % block_rows == 0:
            return block_rows
    return row_count


def compute_momentum(step_count: int) -> float:
    """Return a momentum in [0.5, 0.9]: lower in a short run, whose gradients go stale sooner."""
    return min(0.9, max(0.5, 1 - 48 / step_count))


class StackedMuon:
    """Updates parameters whose leading dimension is the K members of a stacked model."""

    def __init__(
        self,
        muon_parameters: Sequence[Tensor],
        adam_parameters: Sequence[Tensor],
        learning_rates: Tensor,
        weight_decays: Tensor,
        device_context: DeviceContext,
        step_count: int,
    ) -> None:
        """`learning_rates` and `weight_decays` are K×1×1. Only `muon_parameters` decay."""
        self._muon_parameters = list(muon_parameters)
        self._adam_parameters = list(adam_parameters)
        self._learning_rates = learning_rates
        self._weight_decays = weight_decays
        self._device_context = device_context
        self._momentum = compute_momentum(step_count)
        self._momentum_buffers = [torch.zeros_like(p).flatten(2) for p in self._muon_parameters]
        # Adam treats all of a member's parameters as one flat vector.
        self._adam_sizes = [parameter[0].numel() for parameter in self._adam_parameters]
        self._exp_avg = learning_rates.new_zeros(len(learning_rates), sum(self._adam_sizes))
        self._exp_avg_sq = torch.zeros_like(self._exp_avg)
        self.state = [*self._momentum_buffers, self._exp_avg, self._exp_avg_sq]

    def step(self, loss: Tensor, step_number: int, lr_multiplier: float) -> None:
        """Backpropagate the scalar `loss` and update the parameters. `step_number` starts at 1."""
        parameters = self._muon_parameters + self._adam_parameters
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        muon_count = len(self._muon_parameters)
        with torch.no_grad():
            learning_rates = self._learning_rates * lr_multiplier
            self._apply_muon(gradients[:muon_count], learning_rates)
            adam_learning_rates = learning_rates[:, 0] * ADAM_LR_RATIO
            self._apply_adam(gradients[muon_count:], adam_learning_rates, step_number)

    def _apply_muon(self, gradients: Sequence[Tensor], learning_rates: Tensor) -> None:
        decay_factors = 1 - learning_rates * self._weight_decays
        blocks = [
            self._compute_nesterov_blocks(gradient, buffer)
            for gradient, buffer in zip(gradients, self._momentum_buffers, strict=True)
        ]
        for weight, update in zip(self._muon_parameters, orthogonalize(blocks), strict=True):
            aspect_gain = math.sqrt(max(1, update.shape[1] / update.shape[2]))
            matrix = weight.view(*weight.shape[:2], -1)
            matrix.mul_(decay_factors)
            matrix.addcmul_(update.reshape_as(matrix).float(), learning_rates, value=-aspect_gain)

    def _compute_nesterov_blocks(self, gradient: Tensor, momentum_buffer: Tensor) -> Tensor:
        """Update `momentum_buffer`, and return the Nesterov gradient split into blocks of rows."""
        gradient = gradient.flatten(2)  # K×outputs×inputs
        momentum_buffer.lerp_(gradient, 1 - self._momentum)
        nesterov_gradient = gradient.lerp(momentum_buffer, self._momentum)
        block_rows = select_block_rows(gradient.shape[1])
        blocks = nesterov_gradient.reshape(-1, block_rows, gradient.shape[2])
        mac_count = blocks.numel() * block_rows
        return blocks.to(self._device_context.select_dtype(mac_count))

    def _apply_adam(
        self, gradients: Sequence[Tensor], learning_rates: Tensor, step_number: int
    ) -> None:
        member_count = len(learning_rates)
        flat_gradient = torch.cat([gradient.reshape(member_count, -1) for gradient in gradients], 1)
        beta1 = self._momentum
        self._exp_avg.lerp_(flat_gradient, 1 - beta1)
        self._exp_avg_sq.lerp_(flat_gradient.square_(), 1 - ADAM_BETA2)
        bias_correction = math.sqrt(1 - ADAM_BETA2**step_number) / (1 - beta1**step_number)
        flat_update = self._exp_avg * learning_rates / self._exp_avg_sq.sqrt().add_(ADAM_EPSILON)
        updates = flat_update.split(self._adam_sizes, 1)
        for parameter, update in zip(self._adam_parameters, updates, strict=True):
            parameter.sub_(update.view_as(parameter), alpha=bias_correction)
