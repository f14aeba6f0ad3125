"""Random distortion and dropout of a mini-batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from mnist_bp.config.settings import Settings
from mnist_bp.core import rng, sweeps
from mnist_bp.core.distortion import Distortion, create_distortion
from mnist_bp.core.layers import Dropout
from mnist_bp.core.schedules import compute_distortion_strengths
from mnist_bp.data.transform import InputTransform


class AugmentationState(NamedTuple):
    """The state that determines a step's random draws."""

    key: Tensor
    strength: Tensor  # of the distortion
    #: The index in the whole mini-batch of this shard's first sample.
    offset: int = 0

    @classmethod
    def at(cls, steps: Tensor, settings: Settings, total_steps: int, offset: int = 0) -> "AugmentationState":
        """Return the state for `steps`: one step index, or a vector of them."""
        strength = compute_distortion_strengths(settings.calm, steps, total_steps).float()
        return cls(rng.derive_step_keys(settings.seed, steps), strength, offset)


class Augmentation:
    def __init__(self, settings: Settings, transform: InputTransform | None) -> None:
        self._settings, self._transform = settings, transform
        self._distortions: dict[torch.device, Distortion] = {}
        topology = settings.topology
        self._dropout_widths = [
            topology.stack[name].units for name in topology.get_layer_names(Dropout) if settings.dropout
        ]

    def __call__(self, images: Tensor, step: AugmentationState | None) -> tuple[Tensor, list[Tensor]]:
        """Return the network's inputs, and a dropout mask for each hidden dense layer if `dropout` is set."""
        settings = self._settings
        if step is None or not settings.is_random:
            return images, []
        offset = step.offset
        positions = torch.arange(offset, offset + len(images), dtype=torch.int32, device=images.device)[:, None]

        def create_keys(purpose: int) -> Tensor:
            return rng.derive_sample_keys(step.key, purpose, positions)

        x = images.flatten(1)
        if settings.distorts:
            distortion = self.get_distortion(images.device)
            with torch.autocast(images.device.type, enabled=False):  # in bf16 a position would be off by 0.1 pixel
                source_x, source_y = distortion.sample_source_positions(create_keys(rng.DISTORTION), step.strength)
            source_x = distortion.flip_positions(create_keys(rng.FLIPPING), source_x) if settings.flip else source_x
            x = distortion.resample(x, source_x, source_y)
            if settings.erase:
                x = distortion.erase_rectangles(x, create_keys(rng.ERASING), settings.erase * step.strength)
            x = x / 255 if images.dtype == torch.uint8 else x
        if settings.input_dropout:
            x = sweeps.normalise_uint8(x) * rng.generate_dropout_mask(
                create_keys(rng.INPUT_DROPOUT), x.shape[1], settings.input_dropout
            )
        layers = enumerate(self._dropout_widths)
        return x, [
            rng.generate_dropout_mask(create_keys(rng.DROPOUT + k), units, settings.dropout) for k, units in layers
        ]

    def get_distortion(self, device: torch.device) -> Distortion:
        if device not in self._distortions:
            settings, transform = self._settings, self._transform
            assert transform
            affine = settings.rotation, settings.zoom, settings.shear, settings.shift
            size = transform.height, transform.width
            self._distortions[device] = create_distortion(
                size, affine, settings.elastic, settings.elastic_sigma, device
            )
        return self._distortions[device]
