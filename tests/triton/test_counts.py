import pytest

from benchmarks.gpu_counts import count_sample, models


@pytest.mark.parametrize(("model", "batch"), models().values(), ids=["GPT-2", "Llama"])
def test_a_sample_takes_three_launches_a_tensor_and_three_reads(model, batch):
    counts = count_sample(model, batch, is_fused=True)
    assert counts["tensors"] > 3.5 * len(list(model.parameters()))
    assert 0 < counts["launches"] <= 3 * counts["tensors"]
    assert 2 * counts["bytes"] < counts["moved"] <= 3 * counts["bytes"]
