"""Padded programs go through XLA's CUDA compiler. A plan pads nothing, so they come from the stand-in."""

import json

import pytest
import stand_in
from absent_gpu import compile_for_h100
from support import run_python

PROGRAM = """
import ctypes, json, os, torch, torch_xla, torch_xla.debug.metrics as met, transformers as T
from torch_xla.experimental.buckets import mark_varying
config = T.LlamaConfig(
    vocab_size=99, hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4,
    num_key_value_heads=2, attention_dropout=0.1,
)
model, ids = T.LlamaForCausalLM(config).to("xla"), torch.randint(1, 99, (2, 35)).to("xla")
{step}
assert met.counter_value("PaddedLaunch") and not met.counter_value("PaddingRefused")
latest = ctypes.CDLL(os.environ["PJRT_LIBRARY_PATH"]).strict_latest_program
latest.restype = ctypes.c_char_p
print(json.dumps(latest().decode()))
"""
TRAINING = """
with torch.autocast("xla", torch.bfloat16):
    loss = model(mark_varying(ids, 1), labels=ids).loss
loss.backward()
torch_xla.sync(wait=True)
"""
DECODING = """
cache = T.DynamicCache()
with torch.no_grad():
    for _ in range(5):
        ids = model.eval()(ids, past_key_values=cache).logits[:, -1:].argmax(-1)
        torch_xla.sync(wait=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("step", [TRAINING, DECODING], ids=["training", "decoding"])
def test_a_padded_step_compiles_for_an_h100(step):
    done = run_python(PROGRAM.format(step=step), **stand_in.settings(platform_name="cuda"))
    program = compile_for_h100(json.loads(done.stdout))
    sizes = {size for each in program.instructions() for array in each.results for size in array.dims}
    assert 128 in sizes and sizes.isdisjoint(range(35, 40))
