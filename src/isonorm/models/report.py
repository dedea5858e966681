"""`PatchReport`."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class PatchReport:
    """The result of `patch`.

    Attributes:
        replaced: What each replaced module now computes, by module name.
        left: Why each other module may not be batch-invariant, by module name.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    _undo: list[Callable[[], None]] = field(default_factory=list, repr=False)

    def undo(self) -> None:
        """Restore the model to its state before this `patch` call. Modules that were added since are restored too."""
        while self._undo:
            self._undo.pop()()

    def __str__(self) -> str:
        replaced, left = format_notes(self.replaced), format_notes(self.left)
        return "\n".join([f"Replaced {len(self.replaced)}", *replaced, f"Left {len(self.left)}", *left])


def format_notes(notes: dict[str, str]) -> list[str]:
    """Return one indented line for each distinct note, with the first module that has it."""
    names_by_note = collections.defaultdict(list)
    for name, note in notes.items():
        names_by_note[note].append(name or "the model itself")
    return [
        f"  {first} and {len(others)} more: {note}" if others else f"  {first}: {note}"
        for note, (first, *others) in names_by_note.items()
    ]
