"""torch-uncertainty's SWAG, in the recipe's own loops: those are leaner than its Lightning ones."""

from torch import nn
from torch_uncertainty.methods import SWAG
from torchvision.models import resnet18

from benchmarks.speed import recipe
from benchmarks.speed.measure import RANK, Figures, noise, timed


def wrapped(model: nn.Module, start: int = 0) -> SWAG:
    """It draws networks at every snapshot. It is spared that, until they are needed."""
    return SWAG(model, start, 1, scale=0.5, max_num_models=RANK, num_estimators=0)


def averaging(train: int, test: int, draws: int, timed_draws: int) -> Figures:
    swag = wrapped(recipe.preresnet(20))
    for epoch in range(RANK):
        swag.update_wrapper(epoch + 1)
    train_rows, test_rows = recipe.loader(noise(train), True), recipe.loader(noise(test), False)
    # It shows each batch to all its draws, so it prepares the test images once.
    batches = []
    preparing = timed(lambda: batches.extend(test_rows))
    recipe.probabilities(swag.core_model, batches[: recipe.WARM_UP])

    def work() -> None:
        swag.samples = [swag.sample(swag.scale) for _ in range(timed_draws)]
        swag.bn_update(train_rows, "cpu")
        for network in swag.samples:
            network.eval()
        recipe.probabilities(swag, batches)

    return {"seconds": preparing + timed(work) * draws / timed_draws}


def training(batches: int) -> Figures:
    swag = wrapped(recipe.preresnet(20))
    return {"seconds": recipe.epoch_seconds(swag, batches) + timed(lambda: swag.update_wrapper(1))}


def tables(rows: int, epochs: int, swag_epochs: int, members: int, timed_members: int) -> Figures:
    mlp = recipe.source("networks/small.py")["mlp"]
    next(recipe.table_epochs(mlp((8,), 2), rows, 1))

    def work() -> None:
        for _ in range(timed_members):
            swag = wrapped(mlp((8,), 2), epochs)
            for epoch in recipe.table_epochs(swag, rows, epochs + swag_epochs):
                swag.update_wrapper(epoch)

    return {"seconds": timed(work) * members / timed_members}


def member(snapshots: int) -> Figures:
    """For its peak memory. With no snapshots, this is plain training."""
    model = resnet18(num_classes=10)
    swag, rows = wrapped(model) if snapshots else None, recipe.loader(noise(8), True)
    steps = recipe.image_steps(model, [*rows] * (snapshots or RANK))
    for epoch, _ in enumerate(steps, 1):
        if swag:
            swag.update_wrapper(epoch)
    return {}
