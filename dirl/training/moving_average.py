"""The exponential moving average of a model's weights, which is the model that a run delivers."""

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class MovingAverage:
    """Averages the floating-point parameters and buffers that `model` and `ema_model` do not share."""

    def __init__(self, model: nn.Module, ema_model: nn.Module, decay: float) -> None:
        pairs = [
            (average, current)
            for average, current in zip(ema_model.state_dict().values(), model.state_dict().values(), strict=True)
            if average.is_floating_point() and average.data_ptr() != current.data_ptr()
        ]
        self._averages = [average for average, _ in pairs]
        self._current = [current for _, current in pairs]
        self._update_averages = get_ema_multi_avg_fn(decay)
        addresses = {tensor.data_ptr() for tensor in self._current}
        # The buffers of `model` that training changes, such as batch norm's statistics.
        self.model_buffers = [buffer for buffer in model.buffers() if buffer.data_ptr() in addresses]

    def update(self) -> None:
        self._update_averages(self._averages, self._current, 0)

    def is_model_finite(self) -> bool:
        return bool(torch.stack([tensor.isfinite().all() for tensor in self._current]).all())
