import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv
from scipy.ndimage import gaussian_filter

from members.data.batches import Vectors, batch_slices
from members.data.images import Images
from members.data.shifts import shifted


def raw(pixels, batch_size=4, augment="none"):
    channels, labels = pixels.shape[-1], torch.arange(len(pixels))
    return Images(pixels, labels, torch.zeros(channels), torch.ones(channels), batch_size, augment)


def noise(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8)


@given(st.integers(0, 100), st.integers(2, 20))
def test_batches_cover_every_row_once_and_none_is_alone(rows, size):
    parts = [range(rows)[part] for part in batch_slices(rows, size)]
    assert [row for part in parts for row in part] == list(range(rows))
    assert all(min(rows, 2) <= len(part) <= size + 1 for part in parts)
    assert len(raw(noise(rows, 1, 1, 1), size)) == len(parts)


@pytest.mark.parametrize(("augment", "kinds"), [("none", 1), ("crop", 9), ("crop_flip", 18)])
def test_each_augmented_image_is_a_window_of_its_padded_original(augment, kinds):
    pixels = noise(300, 8, 10, 3)
    before, seen, rows = pixels.clone(), set(), []
    for inputs, labels in raw(pixels, 64, augment).epoch(seed=0):
        assert inputs.is_contiguous(memory_format=torch.channels_last)
        for image, row in zip(inputs.permute(0, 2, 3, 1).numpy(), labels.tolist(), strict=True):
            padded = np.pad(pixels[row], ((1, 1), (1, 1), (0, 0)))
            (window,) = [
                (top, left, step)
                for top, left in np.ndindex(3, 3)
                for step in (1, -1)
                if np.array_equal(image, padded[top : top + 8, left : left + 10][:, ::step])
            ]
            seen.add(window)
            rows.append(row)
        inputs.zero_()
    assert len(seen) == kinds
    assert sorted(rows) == list(range(300)) != rows
    assert torch.equal(pixels, before)


def test_inputs_are_normalised_by_channel():
    pixels = torch.tensor([10, 50], dtype=torch.uint8).expand(2, 1, 1, 2)
    images = Images(pixels, torch.zeros(2), torch.tensor([4.0, 60]), torch.tensor([2.0, 5]), 2)
    assert images.inputs(slice(1)).flatten().tolist() == [3, -2]


@pytest.mark.parametrize(("severity", "sigma"), list(enumerate([0.4, 0.6, 0.7, 0.8, 1.0], 1)))
@pytest.mark.parametrize("shape", [(2, 3, 12, 9), (2, 1, 3, 3)])
def test_blur_matches_scipy(severity, sigma, shape):
    images = noise(*shape)
    expected = gaussian_filter(images.double().numpy(), (0, 0, sigma, sigma), mode="nearest")
    found = shifted(images, "gaussian_blur", severity, [0, 1])
    np.testing.assert_allclose(found, expected, atol=0.501)


@pytest.mark.parametrize(("severity", "sigma"), list(enumerate([0.04, 0.06, 0.08, 0.09, 0.1], 1)))
def test_noise_has_its_deviation_and_does_not_wrap_around(severity, sigma):
    images = torch.tensor([128, 255], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 100, 100)
    grey, white = shifted(images, "gaussian_noise", severity, [0, 1]) / 255
    assert float(grey.std()) == pytest.approx(sigma, rel=0.02)
    assert white.min() > 0.4


def test_a_rows_noise_does_not_depend_on_its_batch():
    images = raw(torch.full((6, 4, 4, 1), 128, dtype=torch.uint8))
    whole, part = (
        images.shifted_inputs(s, "gaussian_noise", 3, 0) for s in (slice(6), slice(4, 6))
    )
    assert torch.equal(whole[4:], part)
    assert not torch.equal(whole[0], whole[1])


def test_contrast_shrinks_each_channel_toward_its_own_mean():
    images = noise(2, 3, 9, 9)
    found, before = shifted(images, "contrast", 2, [0, 1]).double(), images.double()
    torch.testing.assert_close(found.mean((2, 3)), before.mean((2, 3)), atol=0.3, rtol=0)
    torch.testing.assert_close(found.std((2, 3)), before.std((2, 3)) / 2, atol=0.3, rtol=0)


def test_brightness_raises_the_value_of_hsv():
    images = noise(1, 3, 6, 6)
    images[..., 0, 0] = 0
    hsv = rgb_to_hsv(images[0].permute(1, 2, 0).numpy() / 255)
    expected = 255 * hsv_to_rgb(np.minimum(hsv + np.array([0, 0, 0.3]), 1))
    found = shifted(images, "brightness", 5, [0])[0].permute(1, 2, 0)
    np.testing.assert_allclose(found, expected, atol=0.501)


@pytest.mark.parametrize("channels", [1, 3])
def test_pixelation_and_jpeg_lose_detail(channels):
    images = noise(2, channels, 20, 40)
    coarse = shifted(images, "pixelate", 5, [0, 1])[1, 0]
    assert (len(coarse.unique(dim=0)), coarse.unique(dim=1).shape[1]) == (13, 26)
    mild, heavy = (shifted(images, "jpeg", severity, [0, 1]).double() for severity in (1, 5))
    assert 1 < (mild - images).abs().mean() < (heavy - images).abs().mean()
    assert torch.equal(shifted(images[1:], "jpeg", 5, [1]), heavy[1:].byte())
    assert (heavy.mean((2, 3)) - images.double().mean((2, 3))).abs().max() < 3


def test_a_sample_of_rows_follows_its_seed_and_starts_a_larger_one():
    rows = Vectors(torch.arange(20.0)[:, None], torch.arange(20), 4)
    few, many, other = (rows.sample(*one).targets for one in ((5, 0), (99, 0), (5, 1)))
    assert few.tolist() == many[:5].tolist() != other.tolist()
    assert sorted(many.tolist()) == list(range(20))
