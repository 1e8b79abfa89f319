import pytest
import torch
from tqdm import tqdm

from safeloader import SafeDataLoader2

from tests.frameworks.recipes import Model, batches
from tests.support import MP, in_processes


def train_one_cycle(model, optimizer, loader, epochs):
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.1, epochs=epochs, steps_per_epoch=len(loader)
    )
    for _ in range(epochs):
        for batch in tqdm(loader):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            scheduler.step()


def test_the_bar_has_a_total_and_the_schedule_ends_with_the_last_batch(capfd):
    def learning_rates():
        model, rates = Model(), []
        optimizer = torch.optim.SGD(model.parameters())
        model.register_forward_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
        with SafeDataLoader2(batches(25, 4), reading_service=MP(2, "fork")) as loader:
            train_one_cycle(model, optimizer, loader, epochs=2)
        return rates

    (rates,) = in_processes(learning_rates)  # tqdm leaves a thread behind.
    assert len(rates) == 2 * 7
    assert rates[-1] == pytest.approx(0.1 / 25 / 1e4)  # OneCycleLR's floor.
    assert "| 7/7 [" in capfd.readouterr().err
