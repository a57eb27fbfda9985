"""MediaPipe's custom operators, against PyTorch and NumPy."""

import struct

import numpy as np
import torch
from support import assert_close, run
from tflite_models import Builder
from torch.nn import functional

C_SAME = 1


def nchw(array):
    return torch.tensor(array).permute(0, 3, 1, 2)


def nhwc(tensor):
    return tensor.permute(0, 2, 3, 1).numpy()


def results(builder, folder):
    feed = builder.feed()
    return *feed.values(), *run(builder.save(folder), feed, "interpreter")


def test_transposed_convolution_with_bias(tmp_path):
    b = Builder("float32")
    operands = [b.input(1, 4, 6, 3), b.input(5, 2, 4, 3), b.input(5)]
    b.add("Convolution2DTransposeBias", operands, b.tensor([]), raw=struct.pack("<3i", C_SAME, 2, 2))
    x, weights, bias, got = results(b, tmp_path)
    filters = torch.tensor(weights).permute(3, 0, 1, 2)
    assert_close(got, nhwc(functional.conv_transpose2d(nchw(x), filters, torch.tensor(bias), 2, padding=(0, 1))))


def test_unpooling_puts_each_maximum_back(tmp_path):
    b, raw = Builder("float32"), struct.pack("<10i", C_SAME, 3, 2, 3, 2, *[0] * 5)
    pooled = b.add("MaxPoolingWithArgmax2D", [b.input(2, 4, 6, 3)], [b.tensor([]), b.tensor([])], raw=raw)
    b.add("MaxUnpooling2D", pooled, b.tensor([]), raw=raw)
    x, got = results(b, tmp_path)
    assert_close(
        got, nhwc(functional.max_unpool2d(*functional.max_pool2d(nchw(x), (2, 3), return_indices=True), (2, 3)))
    )


def sampled(image, x, y):
    grid = np.stack([x / (image.shape[2] - 1), y / (image.shape[1] - 1)], -1) * 2 - 1
    return nhwc(functional.grid_sample(nchw(image), torch.tensor(grid, dtype=torch.float32), align_corners=True))


def test_resampler(tmp_path):
    b = Builder("float32")
    b.add("Resampler", [b.input(2, 4, 5, 3), b.input(2, 4, 5, 2)], b.tensor([]))
    image, places, got = results(b, tmp_path)
    assert_close(got, sampled(image, places[..., 0], places[..., 1]))


def test_a_crop_around_landmarks_and_the_way_back(tmp_path):
    b, size = Builder("float32"), {"output_height": 4, "output_width": 6}
    landmarks = b.given(b.random.uniform(1, 9, (1, 7, 3)), "f")
    options = {"left_rotation_idx": 1, "right_rotation_idx": 4, "target_rotation_radians": 0.25, **size}
    options |= {"subset_idxs": [0, 2, 5], "scale_x": 1.5, "scale_y": 2.0}
    matrix = b.add("Landmarks2TransformMatrix", [landmarks], b.tensor([]), **options)
    crop = b.add("TransformTensorBilinear", [b.input(1, 9, 10, 2), matrix], b.tensor([]), **size)
    moved = b.add("TransformLandmarks", [b.input(1, 5, 3), matrix], b.tensor([]))
    b.graph.outputs = [matrix.index, crop.index, moved.index]
    landmarks, image, points, matrix, crop, moved = results(b, tmp_path)

    # With points as complex numbers, turning is multiplying.
    marks = landmarks[0, :, 0] + 1j * landmarks[0, :, 1]
    turn = np.exp(1j * (0.25 - np.angle(marks[4] - marks[1])))
    level = marks[[0, 2, 5]] * turn
    centre = (level.real.min() + level.real.max() + 1j * (level.imag.min() + level.imag.max())) / 2

    def in_image(x, y):
        return (centre + (x / 6 - 0.5) * 1.5 * np.ptp(level.real) + 1j * (y / 4 - 0.5) * 2 * np.ptp(level.imag)) / turn

    want = in_image(points[..., 0], points[..., 1])
    assert_close(moved, np.stack([want.real, want.imag, points[..., 2]], -1).astype("f"))
    assert matrix[0, 2:].tolist() == [[0, 0, 1, 0], [0, 0, 0, 1]]
    places = in_image(*np.meshgrid(np.arange(6) + 0.5, np.arange(4) + 0.5))[None] - (0.5 + 0.5j)
    inside = (places.real >= 0) & (places.real <= 9) & (places.imag >= 0) & (places.imag <= 8)
    assert 0 < inside.mean() < 1
    assert_close(crop, sampled(image, places.real, places.imag) * inside[..., None], 1e-4)
