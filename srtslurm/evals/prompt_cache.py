"""What planning knows of the workers' prefix cache. It stands apart from spec.py, which is slow to import."""

from dataclasses import dataclass
from typing import Optional


@dataclass(frozen=True)
class PromptCache:
    """The workers that read prompts, and so hold the prefix cache."""

    role: str = ""
    ranks: int = 0  # that each have a KV cache of their own, over all of these workers
    stated_tokens: Optional[int] = None  # in all of those, where the recipe says
