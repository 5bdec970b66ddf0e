"""Tensors that PyTorch reads on the host are refused on the device, where that would end the process."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

LAYERS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn_tanh": nn.RNN,
    "rnn_relu": lambda *sizes: nn.RNN(*sizes, nonlinearity="relu"),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LAYERS)
def test_the_batch_sizes_of_a_packed_sequence_must_stay_on_the_cpu(name, mode, device):
    layer, packed = LAYERS[name](3, 2), rnn.pack_sequence([torch.randn(2, 3), torch.randn(1, 3)])
    expected = layer(packed)[0].data
    moved = packed.to(device)
    with mode():
        with pytest.raises(ValueError, match=f"{name}: batch_sizes must be on the CPU, but is on xla:0"):
            layer.to(device)(moved._replace(batch_sizes=packed.batch_sizes.to(device)))
        result = layer(moved)[0].data
    assert result.requires_grad == (mode is torch.enable_grad)
    torch.testing.assert_close(result.cpu(), expected)


CALLS = {
    "pad_packed_sequence": lambda x, n: torch._pad_packed_sequence(x, n, False, 0.0, 2),
    "pack_padded_sequence": lambda x, n: rnn.pack_padded_sequence(x, n),
    "tensor_split": lambda x, n: x.tensor_split(n),
    "sobol": lambda x, n: torch._sobol_engine_initialize_state_(n.new_zeros(2, 30), 2),
    "reshape_from_tensor": lambda x, n: torch._reshape_from_tensor(x, n),
    "saturate": lambda x, n: torch._saturate_weight_to_fp16(x),
    "choose_qparams": lambda x, n: torch.choose_qparams_optimized(x[0], 2, 10, 0.1, 8),
    "fbgemm": lambda x, n: torch.fbgemm_linear_quantize_weight(x),
    "rowwise_prune": lambda x, n: torch._rowwise_prune(x, n > 0, torch.int32),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_operator_that_reads_memory_itself_says_so(name, device):
    with pytest.raises(RuntimeError, match=r"(?i)cpu"):
        CALLS[name](torch.ones(2, 2).to(device), torch.tensor([1, 1]).to(device))
