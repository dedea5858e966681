"""The built-in prompts, sized for the server's tokenizer and the model's context length."""

import random
from collections.abc import Sequence

from isonorm.audit.server.client import Client

# The longest exceeds a prefill chunk of 8192 tokens.
DEFAULT_TOKEN_COUNTS = (100, 700, 9000)
_MAX_SAMPLE_LENGTH = 2000
# The token count of a prompt is an estimate, so it stays below this fraction of the limit.
_MAX_LIMIT_FRACTION = 0.85
_SUBJECTS = ("The farmer", "A doctor", "My neighbor", "The old captain", "Her brother", "One student", "The mayor")
_VERBS = ("found", "painted", "sold", "described", "lost", "repaired", "carried", "measured")
_OBJECTS = ("a boat", "the red door", "two maps", "an engine", "the letter", "a small clock", "some tools")
_LOCATIONS = ("near the river", "in the city", "at the market", "behind the school", "on the island", "at home")


def make_text(character_count: int, seed: str) -> str:
    """Return at most `character_count` ASCII characters of random sentences, ending at a word boundary."""
    generator = random.Random(seed)
    text = ""
    while len(text) <= character_count:
        text += " ".join(map(generator.choice, (_SUBJECTS, _VERBS, _OBJECTS, _LOCATIONS))) + ". "
    return text[:character_count].rsplit(" ", 1)[0]


async def make_prompts(client: Client, token_counts: Sequence[int], token_limit: int) -> list[str]:
    """Return prompts of about `token_counts` tokens, reduced to fit `token_limit`, without duplicates."""
    # An ASCII character is at most one token, so the sample fits with any tokenizer.
    sample = make_text(min(token_limit, _MAX_SAMPLE_LENGTH), "sample")
    completion = await client.complete(sample, max_tokens=1)
    characters_per_token = len(sample) / (completion.prompt_token_count or len(sample))
    counts = sorted({min(count, int(token_limit * _MAX_LIMIT_FRACTION)) for count in token_counts})
    return [make_text(max(1, round(count * characters_per_token)), f"prompt {count}") for count in counts]
