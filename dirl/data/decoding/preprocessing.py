"""The preprocessing that a run derives from its data, and applies to new images."""

from pydantic import BaseModel

from dirl.data.decoding.value_range import PeakLevels, Range, ValueScale

UNBOUNDED_LEVELS = PeakLevels()


class Preprocessing(BaseModel):
    """Settings derived from the training data. The field names are keys in the run's metadata file."""

    grey: bool
    source_range: Range | None
    target_range: Range | None
    depth: bool = False
    levels: PeakLevels | None = None  # of the training images; new images are checked against them

    @property
    def source_scale(self) -> ValueScale:
        return ValueScale(self.source_range, None, self.depth)

    @property
    def target_scale(self) -> ValueScale:
        """The scale of real images. A run that had none uses the source's range."""
        value_range = self.target_range or self.source_range
        if value_range is None or (self.levels and self.levels.eight_bit == "all" and not self.depth):
            return ValueScale(None)
        # Without measured levels, assume that the images span the range.
        low, high = value_range
        levels = self.levels or PeakLevels(low + (high - low) / 128, low + (high - low) / 32, high, high)
        return ValueScale(value_range, None if levels == UNBOUNDED_LEVELS else levels, self.depth)

    def with_range(self, value_range: Range) -> Preprocessing:
        """Return a copy that reads new images in `value_range`, without checking their levels."""
        return self.model_copy(update={"target_range": value_range, "levels": UNBOUNDED_LEVELS})
