"""The exception for invalid user input, and functions that format its messages."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_CHOICES = 100


class DirlError(Exception):
    """An error that the user can fix. The message names the file or key, and the fix."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return "Did you mean ...? " if one of `choices` is close to `name`, and otherwise an empty string."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(name.lower(), by_lower_case, n=1)
    return f"Did you mean '{by_lower_case[matches[0]]}'? " if matches else ""


def format_choices(name: str, choices: Iterable[str]) -> str:
    """Return the hint for an invalid `name`: the closest of `choices`, if any, and then all of them."""
    names = list(choices)
    return f"{format_suggestion(name, names)}Choose from: {format_examples(names, MAX_LISTED_CHOICES)}."


def format_examples(names: list[str], max_count: int = 3) -> str:
    """Return the first `max_count` of `names`, comma-separated, followed by the count of the rest."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`, to quote in a one-line message."""
    return str(error).strip().partition("\n")[0]
