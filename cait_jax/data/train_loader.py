"""Makes any rows of any training batch, from nothing but the seed and the step."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from random import Random

from PIL import Image

from cait_jax.data.augmenting import Augmenter
from cait_jax.data.batches import TrainBatch
from cait_jax.data.boxes import NO_BOX, Box, cutmix_box, erase_box
from cait_jax.data.decoding import BrokenImageError
from cait_jax.data.pipeline import Broken, Piece
from cait_jax.data.randaugment import Pixels
from cait_jax.data.sampling import batch_indices
from cait_jax.data.split import Example, Split
from cait_jax.errors import CaitError

MIX_ROWS = 64  # rows that share a Mixup or CutMix draw, as one GPU's batch does in DeiT's code
_REPLACEMENTS = 50  # tries to find a whole image


@dataclasses.dataclass(frozen=True)
class TrainLoader:
    split: Split
    augmenter: Augmenter
    batch_size: int
    seed: int
    # The label and pixels of each image met so far, or None if they are not to be kept.
    memory: dict[int, tuple[int, Image.Image | Pixels]] | None = None

    def __call__(self, piece: Piece) -> tuple[TrainBatch, Broken]:
        step, rows = piece
        size, settings = self.augmenter.preprocessing.image_size, self.augmenter.augmentation
        indices = batch_indices(
            len(self.split),
            batch_size=self.batch_size,
            repeats=settings.repeats,
            seed=self.seed,
            step=step,
        )
        copies = defaultdict(list)
        for place, index in enumerate(indices[rows.start : rows.stop].tolist()):
            copies[index].append(place)

        batch = TrainBatch.zeros(len(rows), size)
        broken: Broken = {}
        for drawn, (index, label, decoded) in self._decode_all(list(copies), step, broken):
            for place in copies[drawn]:
                rng = self._random("row", step, rows[place])
                batch.images[place] = self.augmenter.augment(decoded, rng)
                batch.labels[place], batch.indices[place] = label, index
                if rng.random() < settings.erase_probability:
                    batch.erase_box[place] = erase_box(rng, size)

        for start in range(rows.start - rows.start % MIX_ROWS, rows.stop, MIX_ROWS):
            run = slice(max(start - rows.start, 0), start + MIX_ROWS - rows.start)
            batch.mix_weight[run], batch.cutmix_box[run] = self._draw_mix(step, start)
        return batch, broken

    def _random(self, purpose: str, step: int, number: int) -> Random:
        return Random(f"{self.seed} {purpose} {step} {number}")

    def _decode_all(
        self, indices: list[int], step: int, broken: Broken
    ) -> Iterator[tuple[int, tuple[int, int, Image.Image | Pixels]]]:
        known = {i: self.memory[i] for i in indices if self.memory and i in self.memory}
        yield from ((index, (index, *found)) for index, found in known.items())
        unknown = [index for index in indices if index not in known]
        for drawn, example in zip(unknown, self.split.read(unknown), strict=True):
            index, label, decoded = self._decode_or_replace(drawn, example, step, broken)
            if self.memory is not None:
                self.memory[index] = label, decoded
            yield drawn, (index, label, decoded)

    def _decode_or_replace(
        self, drawn: int, example: Example, step: int, broken: Broken
    ) -> tuple[int, int, Image.Image | Pixels]:
        index = drawn
        for attempt in range(_REPLACEMENTS):
            try:
                return index, example.label, self.augmenter.decode(example.image)
            except BrokenImageError as error:
                broken[example.name] = error.reason
            index = self._random(f"replacement {attempt}", step, drawn).randrange(len(self.split))
            example = self.split[index]
        name, reason = broken.popitem()
        raise CaitError(
            f"{_REPLACEMENTS} images in a row cannot be used, among them {name}: {reason}. "
            "Check that the dataset is complete and still in place."
        )

    def _draw_mix(self, step: int, first_row: int) -> tuple[float, Box]:
        """Mixup's weight and CutMix's box; the one that loses the coin toss changes nothing."""
        settings, rng = self.augmenter.augmentation, self._random("mix", step, first_row)
        if settings.cutmix and (not settings.mixup or rng.random() < 0.5):
            area = rng.betavariate(settings.cutmix, settings.cutmix)
            return 1, cutmix_box(rng, self.augmenter.preprocessing.image_size, area)
        return rng.betavariate(settings.mixup, settings.mixup) if settings.mixup else 1, NO_BOX
