"""The prompts, from the command line, from files or built in."""

from pathlib import Path

BUILT_IN_PROMPTS = (
    "A lighthouse keeper writes in her log that the lamp has turned slowly for three nights, that the gears are dry, "
    "and that the supply boat is two weeks late. She has a can of cooking oil, a box of candles and a short-wave radio "
    "that only receives. What should she do first, and why?",
    "Explain to a new programmer why adding the same floating-point numbers in two different orders can give two "
    "different sums. Give a small example, and say when the difference matters in practice and when it does not.",
    "Write the opening of a story about a cartographer who finds that a river on her newest map is not on any older "
    "one. It should mention the weather, a letter that she has not opened, and the price of ink.",
)
IMAGE_PROMPT = "Describe what you see."


class InputError(Exception):
    """A one-line description of invalid input."""

    @classmethod
    def from_error(cls, problem: str, error: Exception) -> "InputError":
        """Append a library's error message, joined into one line."""
        return cls(f"{problem}: {' '.join(str(error).split())}")


def collect_prompts(prompts: list[str], files: list[Path], has_images: bool) -> list[str]:
    if not all(prompt.strip() for prompt in prompts):
        raise InputError("a prompt is empty")
    return [*prompts, *map(_read_prompt, files)] or ([IMAGE_PROMPT] if has_images else list(BUILT_IN_PROMPTS))


def _read_prompt(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    if not text or "\0" in text:
        raise InputError(f"{file} has NUL characters; save it as UTF-8" if text else f"{file} is empty")
    return text
