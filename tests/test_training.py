import copy
import functools

import pytest
import torch
import transformers
import workloads
from support import compiles, executions, samples, to_device

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def small_transformers_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10)
    model = transformers.ResNetForImageClassification(config)
    return workloads.TransformersLoss(model), (torch.randn(4, 3, 32, 32), torch.randint(10, (4,)))


def pretrained_distilgpt2():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False, **NO_DROPOUT)
    sentence = "The river rose all night, and by morning the lower fields had gone under the water."
    tokens = transformers.AutoTokenizer.from_pretrained(name)([sentence], return_tensors="pt").input_ids
    return workloads.TransformersLoss(model).train(), (tokens, tokens)


def pretrained_resnet_50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return workloads.TransformersLoss(model).eval(), (torch.randn(2, 3, 64, 64), torch.tensor([3, 500]))


def train(model, batch, optimizer, steps, after_step=lambda: None):
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        torch_xla.sync()
        losses.append(loss.item())
        after_step()
    return losses


def check_training(model, batch, make_optimizer, steps):
    """Returns the device's model, after holding its losses to the CPU's and its steps to one cached program."""
    on_device = copy.deepcopy(model).to("xla")
    device_batch = to_device(batch)
    torch_xla.sync()
    met.clear_all()
    history = []
    losses = train(
        on_device,
        device_batch,
        make_optimizer(on_device.parameters()),
        steps,
        lambda: history.append((compiles(), executions(), samples("TransferFromDeviceTime"))),
    )
    assert met.executed_fallback_ops() == []
    compiled, executed, read = history[2]
    assert history[2:] == [(compiled, executed + later, read + later) for later in range(steps - 2)]
    assert losses == pytest.approx(train(model, batch, make_optimizer(model.parameters()), steps), abs=1e-3)
    return on_device


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: workloads.mlp(depth=2), id="small-mlp"),
        pytest.param(lambda: workloads.gpt(depth=1, width=32, length=16, vocabulary=99), id="small-gpt"),
        pytest.param(lambda: workloads.resnet((4, 8), batch=4, pixels=12), id="small-resnet"),
        pytest.param(
            lambda: workloads.distilgpt2(16, n_layer=1, n_embd=24, vocab_size=99, **NO_DROPOUT),
            id="small-distilgpt2",
        ),
        slow(small_transformers_resnet),
        slow(workloads.mlp),
        slow(workloads.gpt),
        slow(workloads.resnet),
        slow(lambda: workloads.distilgpt2(**NO_DROPOUT), id="distilgpt2"),
        slow(pretrained_distilgpt2),
    ],
)
def test_a_model_trains_as_on_the_cpu_in_one_program_a_step(build):
    check_training(*build(), functools.partial(torch.optim.AdamW, lr=1e-4), steps=20)


@pytest.mark.slow
def test_pretrained_resnet_50_is_fine_tuned_as_on_the_cpu():
    """Gently, with frozen statistics. Otherwise even two memory formats on the CPU part by 0.07 in three steps."""
    check_training(*pretrained_resnet_50(), functools.partial(torch.optim.AdamW, lr=1e-5), steps=20)


@pytest.mark.parametrize(
    "build", [small_transformers_resnet, slow(pretrained_distilgpt2), slow(pretrained_resnet_50)]
)
def test_logits_and_gradients_are_as_close_to_exact_as_the_cpus(build):
    """Float64 is the referee: a deep network amplifies rounding beyond any fixed tolerance."""
    wrapper, (inputs, labels) = build()

    def logits_and_gradients(device, dtype):
        model = copy.deepcopy(wrapper.model).to(device, dtype).eval()
        logits = model(inputs.to(device, dtype if inputs.is_floating_point() else None)).logits
        # Not the model's own loss, which is in float32 even for the referee.
        torch.nn.functional.cross_entropy(logits.flatten(end_dim=-2), labels.to(device).flatten()).backward()
        gradients = torch.cat([parameter.grad.cpu().flatten() for parameter in model.parameters()])
        return logits.detach().cpu(), gradients

    exact, cpu, xla = (
        logits_and_gradients(*how)
        for how in [("cpu", torch.float64), ("cpu", torch.float32), ("xla", torch.float32)]
    )
    assert met.executed_fallback_ops() == []
    for exact_value, cpu_value, xla_value in zip(exact, cpu, xla, strict=True):
        assert (xla_value - exact_value).norm() <= 4 * (cpu_value - exact_value).norm()


OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
    "sgd-nesterov": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": functools.partial(torch.optim.Adam, lr=0.01, weight_decay=0.1, amsgrad=True),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, maximize=True),
}


@pytest.mark.parametrize("form", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_form_of_an_optimizer_follows_the_cpus(name, form):
    model, batch = workloads.Classifier(torch.nn.Linear(5, 3)), (torch.randn(8, 5), torch.randint(3, (8,)))
    on_device = check_training(model, batch, functools.partial(OPTIMIZERS[name], **form), steps=6)
    torch.testing.assert_close(on_device.cpu().state_dict(), model.state_dict())


def test_a_loaded_transformers_model_changes_mode_on_the_device(tmp_path, device):
    wrapper, _ = small_transformers_resnet()
    wrapper.model.save_pretrained(tmp_path)
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path).to(device)
    assert model.train().training
    assert not model.eval().training


@pytest.mark.parametrize(
    ("optimizer", "operator"),
    [(torch.optim.AdamW, "aten::_fused_adamw_"), (torch.optim.RMSprop, "aten::_foreach_addcdiv_")],
)
def test_optimizers_default_to_their_fastest_form(device, optimizer, operator):
    parameter = torch.nn.Parameter(torch.ones(3, device=device))
    parameter.grad = torch.ones_like(parameter)
    with torch.profiler.profile() as profile:
        optimizer([parameter]).step()
    assert operator in {event.name for event in profile.events()}


def test_device_memory_is_flat_from_step_to_step(device):
    model, batch = workloads.mlp(depth=1)
    used = []
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    train(model, to_device(batch), optimizer, 30, lambda: used.append(xm.get_memory_info()["bytes_used"]))
    assert max(used[3:]) <= used[2]
