from tests.support.saving import save, store_at
from tests.support.training import Rank


def save_and_update(device, overrides, folder=None):
    """What is saved is the model as it was loaded."""
    rank = Rank(device, overrides)
    if folder:
        save(rank, store_at(folder), 1)
    return {"held": rank.held(), 1: rank.update(1)}
