"""With the script unchanged, changing shapes compile little on the strict stand-in, which cannot replay a step."""

import json
import textwrap

import pytest
import stand_in
from support import run_python

PRELUDE = """
import copy, json, random, torch, torch_xla, torch_xla.debug.metrics as met
torch.manual_seed(0)
def count(name):
    return met.counter_value(name) or 0
def total(name):
    return (met.metric_data(name) or (0, 0))[1]
"""


def on_stand_in(code, **settings):
    """Returns the JSON that the code prints."""
    return json.loads(run_python(PRELUDE + textwrap.dedent(code), **stand_in.settings(), **settings).stdout)


SIZES = "vocab_size=99, hidden_size=64, num_hidden_layers=1, num_attention_heads=4, **more"
MODELS = {
    "gpt2": f"T.GPT2LMHeadModel(T.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, {SIZES}))",
    "llama": f"T.LlamaForCausalLM(T.LlamaConfig(intermediate_size=32, num_key_value_heads=2, {SIZES}))",
}


@pytest.mark.parametrize(
    ("model", "batch", "end"),
    [
        ("gpt2", 1, 2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("gpt2", 3, 2), ("llama", 3, 2), ("llama", 1, None)]
        ),
    ],
)
def test_generate_compiles_nothing_for_a_second_prompt(model, batch, end):
    calls = on_stand_in(f"""
        import transformers as T
        more = dict(initializer_range=0.5, eos_token_id={end})
        model = {MODELS[model]}.eval()
        moved, calls = copy.deepcopy(model).to("xla"), []
        for length in (35, 41, 38):
            ids = torch.randint(1, 99, ({batch}, length))
            mask = torch.ones_like(ids)
            mask[1:, :3] = 0
            options = dict(max_new_tokens=64, min_new_tokens=64, do_sample=False, pad_token_id=0)
            met.clear_all()
            tokens = moved.generate(ids.to("xla"), attention_mask=mask.to("xla"), **options).tolist()
            assert tokens == model.generate(ids, attention_mask=mask, **options).tolist()
            assert met.metric_data("ExecuteTime")[0] >= 64 and total("RestagedData") < 2e5
            calls.append(count("UncachedCompile"))
        print(json.dumps(calls))
    """)
    assert calls[0] <= 10 and calls[1:] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_training_on_random_lengths_compiles_a_few_programs(model):
    compiles, executions, flops = on_stand_in(f"""
        import transformers as T
        more = {{}}
        models = {{"cpu": {MODELS[model]}}}
        models["xla"] = copy.deepcopy(models["cpu"]).to("xla")
        optimizers = {{device: torch.optim.AdamW(each.parameters()) for device, each in models.items()}}
        for length in random.Random(0).choices(range(16, 513), k=200):
            ids, mask, losses = torch.randint(99, (2, length)), torch.ones(2, length, dtype=torch.int64), []
            mask[1, length * 2 // 3 :] = 0
            batch = dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
            for device, each in models.items():
                loss = each(**{{name: x.to(device) for name, x in batch.items()}}).loss
                loss.backward()
                optimizers[device].step()
                optimizers[device].zero_grad()
                torch_xla.sync()
                losses.append(loss.detach().cpu())
            torch.testing.assert_close(*losses)
        executions = met.metric_data("ExecuteTime")[0]
        print(json.dumps([count("UncachedCompile"), executions, total("PaddedFlops") / total("UnpaddedFlops")]))
    """)
    assert compiles <= 9 and executions == 200 and 1 < flops <= 1.5


def test_the_rules_for_small_graphs_and_settled_sizes():
    seen = on_stand_in("""
        seen = {}
        def note(name):
            seen[name] = [count(each) for each in ("UncachedCompile", "Replay", "PaddedLaunch")]
            met.clear_all()

        x = torch.randn(9, 5)
        moved = x.to("xla")
        for name in "sin cos exp tanh abs neg sigmoid relu floor ceil".split():
            torch.testing.assert_close(getattr(moved, name)().sum(0).cpu(), getattr(x, name)().sum(0))
        note("one-offs")

        def chain(x):
            for _ in range(40):
                x = x.sin() + 1
            return x.sum()

        for lengths, name in ([5], "first"), ([6, 7, 100], "others"), ([9] * 5, "settled"):
            for length in lengths:
                x = torch.randn(length)
                torch.testing.assert_close(chain(x.to("xla")).cpu(), chain(x))
            note(name)

        for seed in range(14):
            x = torch.rand(100, generator=torch.Generator().manual_seed(seed))
            moved = x.to("xla")
            torch.testing.assert_close(chain(moved[moved > 0.5]).cpu(), chain(x[x > 0.5]))
        note("counted")
        print(json.dumps(seen))
    """)
    assert seen.pop("counted")[0] <= 3
    assert seen == {"one-offs": [2, 8, 0], "first": [1, 0, 0], "others": [1, 0, 3], "settled": [1, 0, 2]}


def test_programs_that_are_due_together_compile_in_parallel():
    counts = on_stand_in(
        """
        x = torch.rand(7)
        moved = x.to("xla")
        for name in ["sin"] * 70 + ["cos"] * 70 + ["tanh"] * 70:
            x, moved = getattr(x, name)(), getattr(moved, name)()
        torch.testing.assert_close(moved.cpu(), x)
        print(json.dumps([count("UncachedCompile"), count("BackgroundCompile")]))
        """,
        LAZULI_MAX_PROGRAM_OPS="70",
    )
    assert counts[0] == 3 and counts[1] >= 1


def test_a_size_that_settles_runs_padded_until_its_own_program_is_there():
    counts = on_stand_in("""
        def step(length):
            x = torch.rand(length)
            moved = x.to("xla")
            for _ in range(110):
                x, moved = x.sin() + 1, moved.sin() + 1
            torch.testing.assert_close(moved.cpu(), x)
            return count("PaddedLaunch")

        padded = [step(length) for length in (5, 6, *[9] * 8)]
        started = count("BackgroundCompile")
        while step(9) > padded[-1]:
            padded.append(count("PaddedLaunch"))
        print(json.dumps([padded[9], started, count("UncachedCompile")]))
    """)
    assert counts == [9, 1, 3]


def test_a_model_is_initialized_with_the_devices_own_random_numbers():
    code = """
        with torch.device("xla"):
            layers = [torch.nn.Linear(3 + i, 9 - i) for i in range(6)]
        noise = [torch.randn(2, i, dtype=torch.float64, device="xla") for i in range(5)]
        values = [x.tolist() for x in (*noise, *(x for layer in layers for x in layer.parameters()))]
        print(json.dumps([values, count("UncachedCompile"), count("Replay")]))
    """
    (values, compiles, replays), (expected, *_) = (
        on_stand_in(code),
        on_stand_in(code, LAZULI_COMPILE="always"),
    )
    assert values == expected and replays >= 1 and compiles <= 3
