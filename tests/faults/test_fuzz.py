import pytest

from tests.core import logs
from tests.faults import fuzz


@pytest.mark.parametrize("damage", fuzz.DAMAGES)
def test_no_damage_crashes_the_reader(damage):
    payloads = fuzz.seed_payloads("seed")
    runs = [fuzz.read_damaged(".", payloads, damage, seed) for seed in range(150)]
    assert any(run.skipped for run in runs)
    assert sum(bool(run.stats) for run in runs) > 100


def test_a_damaged_file_never_gives_a_wrong_value():
    payloads = fuzz.seed_payloads("seed")
    for seed in range(100):
        run = fuzz.read_damaged(".", payloads, fuzz.damaged_file, seed)
        assert set(run.scalars["loss"].values) == {1}
        weights = run.stats["a/weights"]
        assert list(weights.max) == [logs.weights_at(step).max() for step in weights.steps]
