"""The problems and notes that data validation collects."""

from dataclasses import dataclass, field

from dirl.errors import DirlError

MAX_LISTED_IMAGES = 10


@dataclass
class ValidationReport:
    """Problems stop a run, and are collected so that the user sees them all at once. Notes are informational."""

    problems: list[str] = field(default_factory=list)
    bad_images: list[str] = field(default_factory=list)  # problems that `data.skip_bad` turns into notes
    notes: list[str] = field(default_factory=list)

    def report_bad_images(self, skip: bool, remedy: str = "set data.skip_bad=true") -> None:
        """Add `bad_images` to the notes if `skip`, else to the problems, followed by `remedy`."""
        messages = list(dict.fromkeys(self.bad_images))
        lines = messages[:MAX_LISTED_IMAGES] + [f"and {len(messages) - MAX_LISTED_IMAGES:,} more"] * (
            len(messages) > MAX_LISTED_IMAGES
        )
        if skip:
            self.notes += [f"Skipped: {line}" for line in lines]
        elif messages:
            self.problems += [*lines, f"Repair or remove these {len(messages):,} files, or {remedy}."]

    def require_sound(self) -> None:
        """Raise a `DirlError` that lists the problems, if there are any."""
        if len(self.problems) == 1:
            raise DirlError(self.problems[0])
        if self.problems:
            raise DirlError("\n  ".join(["The data has these problems:", *self.problems]))
