"""Each framework trains through `prefetch` as it does with the plain loader, step for step."""

import copy
from functools import partial

import pytest

import asyncuda

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES, BATCH, ACCUMULATED = 27, 4, 3  # The last batch is short, and so is the last accumulation.


@pytest.fixture
def gpu(device):
    with asyncuda.open_blocking(device) as gpu:
        yield gpu


def start(gpu):
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    data = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(SAMPLES, 4)]
    loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True)
    return model.to("cpu" if gpu.simulated else "cuda"), loader, []


def loss_of(model, batch, losses):
    where = next(model.parameters()).device
    loss = (model(batch["x"].to(where)) - batch["labels"].to(where)).square().mean()
    losses.append(loss.item())
    return loss


def by_lightning(gpu, wrap, _):
    lightning = pytest.importorskip("pytorch_lightning")
    model, loader, losses = start(gpu)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def on_train_batch_start(self, batch, number):
            return -1 if (self.current_epoch, number) == (1, 4) else None

        def training_step(self, batch):
            return loss_of(model, batch, losses)

        def predict_step(self, batch):
            return loss_of(model, batch, losses)

        def configure_optimizers(self):
            return torch.optim.SGD(model.parameters(), 0.05)

    trainer = lightning.Trainer(
        max_epochs=3,
        accumulate_grad_batches=ACCUMULATED,
        accelerator="cpu" if gpu.simulated else "gpu",
        barebones=True,
    )
    trainer.fit(module := Module(), wrap(loader))
    trainer.predict(module, wrap(torch.utils.data.DataLoader(loader.dataset, BATCH)))
    return losses


def by_accelerate(gpu, wrap, _, is_wrapped_first=False):
    accelerate = pytest.importorskip("accelerate")
    model, loader, losses = start(gpu)
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()
    accelerator = accelerate.Accelerator(cpu=gpu.simulated, gradient_accumulation_steps=ACCUMULATED)
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), 0.05))
    loader = (
        accelerator.prepare(wrap(loader)) if is_wrapped_first else wrap(accelerator.prepare(loader))
    )
    for epoch in range(3):
        for number, batch in enumerate(loader):
            if (epoch, number) == (1, 4):
                break
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch, losses))
                optimizer.step()
                optimizer.zero_grad()
    return losses


def by_trainer(gpu, wrap, folder):
    transformers, accelerate = (
        pytest.importorskip("transformers"),
        pytest.importorskip("accelerate"),
    )
    model, loader, losses = start(gpu)
    accelerate.state.AcceleratorState._reset_state(True)

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return wrap(super().get_train_dataloader())

        def compute_loss(self, model, batch, **_):
            return loss_of(model, batch, losses)

    class StopEarly(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop |= state.global_step == 4

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=3,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        learning_rate=0.05,
        use_cpu=gpu.simulated,
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=loader.dataset, callbacks=[StopEarly()]).train()
    return losses


@pytest.mark.parametrize(
    "train",
    [by_lightning, by_accelerate, partial(by_accelerate, is_wrapped_first=True), by_trainer],
    ids=["Lightning", "accelerate", "accelerate, prepared afterwards", "Trainer"],
)
def test_the_losses_are_the_plain_loaders(gpu, train, tmp_path):
    plain = train(gpu, lambda loader: loader, tmp_path)
    assert len(plain) >= 17
    assert train(gpu, partial(gpu.prefetch, convert=asyncuda.to_torch), tmp_path) == plain


def test_a_prepared_loader_with_no_length_is_refused(gpu):
    accelerate = pytest.importorskip("accelerate")

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.ones(4, 2))

    loader = accelerate.data_loader.prepare_data_loader(
        torch.utils.data.DataLoader(Stream()), "cpu", 1, 0
    )
    with pytest.raises(TypeError, match="no true len.*use it as it is"):
        gpu.prefetch(loader)


def test_a_checkpoint_taken_under_training_restores_the_plain_loops_weights(gpu, tmp_path):
    def train(model, loader, optimizer, epochs):
        for epoch in epochs:
            torch.manual_seed(epoch)
            for batch in loader:
                optimizer.zero_grad()
                loss_of(model, batch, []).backward()
                optimizer.step()

    def begin():
        model, loader, _ = start(gpu)
        return model, loader, torch.optim.Adam(model.parameters(), 0.05)

    plain, loader, optimizer = begin()
    train(plain, loader, optimizer, range(3))
    model, loader, optimizer = begin()
    loader = gpu.prefetch(loader, convert=asyncuda.to_torch)
    train(model, loader, optimizer, [0])
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    saving = gpu.download(state, convert=asyncuda.to_torch)
    train(model, loader, optimizer, [1, 2])
    finished = copy.deepcopy(model.state_dict())
    torch.save(saving.result(), tmp_path / "checkpoint")
    saved = torch.load(tmp_path / "checkpoint")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(model, loader, optimizer, [1, 2])
    torch.testing.assert_close(
        [finished, model.state_dict()], [plain.state_dict()] * 2, atol=0, rtol=0
    )


def test_accelerate_resumes_in_the_middle_of_an_epoch(gpu):
    accelerate = pytest.importorskip("accelerate")

    def resumed(wrap):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()
        accelerator = accelerate.Accelerator(cpu=gpu.simulated, gradient_accumulation_steps=2)
        loader = wrap(accelerator.prepare(torch.utils.data.DataLoader(range(10), 2)))
        seen = [batch.tolist() for batch in loader]
        for batch in accelerator.skip_first_batches(loader, 2):
            with accelerator.accumulate():
                seen.append((batch.tolist(), accelerator.sync_gradients))
        return seen

    assert resumed(partial(gpu.prefetch, convert=asyncuda.to_torch)) == resumed(lambda plain: plain)
