"""Sampling, dropout, distortion and schedules."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from torch.nn import functional
from torch.optim import lr_scheduler

from mnist_bp.core import rng
from mnist_bp.core.distortion import create_distortion
from mnist_bp.core.sampling import Sampler
from mnist_bp.core.schedules import compute_learning_rates

CPU = torch.device("cpu")


def create_keys(count, step=0, seed=0):
    positions = torch.arange(count, dtype=torch.int32)[:, None]
    return rng.derive_sample_keys(rng.derive_step_keys(seed, torch.tensor(step)), rng.DISTORTION, positions)


def list_batches(sampler, steps):
    rows = sampler.get_indices(steps, CPU)
    return [batch for part, size in sampler.split_by_batch_size(steps) for batch in rows[part, :size].tolist()]


@given(st.integers(1, 40), st.integers(1, 50), st.booleans(), st.integers(1, 59))
def test_batches_do_not_depend_on_where_blocks_begin(samples, size, shuffle, boundary):
    sampler = Sampler(samples, size, shuffle, seed=3)
    assert list_batches(sampler, range(60)) == list_batches(sampler, range(boundary)) + list_batches(
        sampler, range(boundary, 60)
    )


def test_each_epoch_is_a_fresh_permutation_with_a_short_last_batch():
    batches = list_batches(Sampler(23, 10, True, seed=0), range(6))
    first, second = ([row for batch in epoch for row in batch] for epoch in (batches[:3], batches[3:]))
    assert [len(batch) for batch in batches] == [10, 10, 3] * 2
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second


def test_draws_with_replacement_are_uniform_and_follow_the_seed():
    rows = Sampler(1000, 100, False, seed=0).get_indices(range(2000), CPU)
    assert 0.001 < stats.chisquare(np.bincount(rows.flatten(), minlength=1000)).pvalue < 0.999
    distinct = np.mean([len(set(batch)) for batch in rows.tolist()])
    assert distinct == pytest.approx(1000 * (1 - 0.999**100), abs=0.2)
    assert (rows == Sampler(1000, 100, False, seed=1).get_indices(range(2000), CPU)).float().mean() < 0.002


def test_dropout_masks_are_like_torchs_and_independent():
    mask, later = (rng.generate_dropout_mask(create_keys(500, step), 400, 0.3) for step in (0, 1))
    torch.testing.assert_close(mask.unique(), functional.dropout(torch.ones(500), 0.3).unique())
    assert mask.mean().item() == pytest.approx(1, abs=0.005)
    for a, b in ((mask, later), (mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
        assert abs(np.corrcoef(a.flatten(), b.flatten())[0, 1]) < 0.01


def create_cpu_distortion(size=(28, 28), affine=(0, 0, 0, 0), alpha=0):
    return create_distortion(size, affine, alpha, 5, torch.device("cpu"))


def test_resampling_matches_grid_sample():
    images = torch.randint(256, (20, 9 * 14), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    distortion = create_cpu_distortion((9, 14), (20, 0.2, 0.2, 3), 30)
    x, y = distortion.sample_source_positions(create_keys(20), torch.tensor(1.0))
    grid = torch.stack([x / 13, y / 8], 2).view(20, 9, 14, 2) * 2 - 1
    expected = functional.grid_sample(images.view(20, 1, 9, 14).float(), grid, "bilinear", "border", True)
    torch.testing.assert_close(distortion.resample(images, x, y), expected.flatten(1), rtol=0, atol=2e-3)
    assert torch.equal(
        distortion.resample(images, *distortion.sample_source_positions(create_keys(20), torch.tensor(0.0))),
        images.float(),
    )


def test_flipping_mirrors_half_of_the_images_in_every_channel():
    images, distortion = torch.rand(2000, 3, 5, 8, generator=torch.manual_seed(0)), create_cpu_distortion((5, 8))
    x, y = distortion.sample_source_positions(create_keys(2000), torch.tensor(1.0))
    flipped = distortion.resample(images.flatten(1), distortion.flip_positions(create_keys(2000), x), y)
    is_mirrored, is_kept = ((flipped == each.flatten(1)).all(1) for each in (images.flip(3), images))
    assert (is_mirrored ^ is_kept).all() and is_mirrored.float().mean().item() == pytest.approx(0.5, abs=0.03)


def test_erasing_zeroes_one_rectangle_of_a_uniform_area_in_half_of_the_images():
    erased = create_cpu_distortion((60, 90)).erase_rectangles(torch.ones(2000, 2 * 5400), create_keys(2000), 0.3)
    first, second = (erased == 0).view(-1, 2, 60, 90).unbind(1)
    assert torch.equal(first, second)
    boxes = [ndimage.find_objects(mask.astype(int))[0] for mask in first.numpy() if mask.any()]
    assert len(boxes) == pytest.approx(1000, abs=60)
    height, width = np.transpose([[axis.stop - axis.start for axis in box] for box in boxes])
    assert (height * width).sum() == first.sum()
    assert stats.kstest(height * width / 5400, stats.uniform(0, 0.3).cdf).pvalue > 0.01
    ratios = ((width / 90) / (height / 60))[height * width > 500]
    assert (ratios.min(), ratios.max()) == pytest.approx((1 / 3, 3), rel=0.1)
    torch.testing.assert_close(first.sum(0).float(), first.sum(0).float().flip(0, 1), atol=45, rtol=0)


def test_rotation_is_about_the_centre_and_bounded_by_its_angle():
    distortion = create_cpu_distortion(affine=(15, 0, 0, 0))
    rotated = torch.complex(
        *(axis - 13.5 for axis in distortion.sample_source_positions(create_keys(500), torch.tensor(1.0)))
    )
    degrees = (rotated / torch.complex(distortion.x - 13.5, distortion.y - 13.5)).angle().rad2deg()
    assert degrees.std(1).max() < 1e-3
    assert (degrees.min().item(), degrees.max().item()) == pytest.approx((-15, 15), abs=0.3)


def test_elastic_fields_have_the_covariance_of_blurred_noise():
    distortion = create_cpu_distortion(alpha=36)
    x, y = distortion.sample_source_positions(create_keys(4000), torch.tensor(1.0))
    actual = (x - distortion.x).view(-1, 28, 28).numpy()
    noise = np.random.default_rng(0).uniform(-1, 1, (1500, 1500))
    simard = 36 * ndimage.gaussian_filter(noise, 5, mode="wrap")
    for gap in (0, 4, 10):
        expected = (simard * np.roll(simard, gap, 0)).mean()
        assert (actual[:, gap:] * actual[:, : 28 - gap]).mean() == pytest.approx(expected, abs=0.07)
    assert abs(((x - distortion.x) * (y - distortion.y)).mean()) < 0.03


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_match_torchs(schedule):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    decay = {
        "constant": lambda: lr_scheduler.ConstantLR(optimiser, 1),
        "linear": lambda: lr_scheduler.LinearLR(optimiser, 1, 0, 80),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimiser, 80),
    }[schedule]()
    scheduler = lr_scheduler.SequentialLR(optimiser, [lr_scheduler.LinearLR(optimiser, 1 / 21, 1, 20), decay], [20])
    for rate in compute_learning_rates(0.3, schedule, 0.2, torch.arange(100).double(), 100):
        assert rate.item() == pytest.approx(scheduler.get_last_lr()[0])
        optimiser.step()
        scheduler.step()
