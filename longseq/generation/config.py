"""Configuration of beam search and sampling."""

import dataclasses

from longseq.errors import require, require_at_least, require_choice, require_seed

DEFAULT_MAX_NEW_TOKENS = 256


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """See docs/summarization.md for the fields. Lengths include the forced and end tokens."""

    beams: int = 1
    max_tokens: int | None = None
    min_tokens: int | None = None
    length_penalty: float = 1.0
    length_offset: int = 0
    early_stop: str = "when_unlikely"
    no_repeat_ngram: int = 0
    first_id: int | None = None
    force_end: bool = False
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    sampling_seed: int = 0
    extra_end_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require_at_least(self, 1, "beams")
        require_at_least(self, 0, "length_offset", "no_repeat_ngram", "temperature", "top_k")
        require_at_least(self, 2, "max_tokens")
        require_at_least(self, 0, "min_tokens", "first_id")
        require(
            all(type(id_) is int and id_ >= 0 for id_ in self.extra_end_ids),
            "extra_end_ids",
            f"must be token ids, got {self.extra_end_ids}",
        )
        require_choice("early_stop", self.early_stop, ("when_full", "when_unlikely", "never"))
        require(0 < self.top_p <= 1, "top_p", f"must be in (0, 1], got {self.top_p}")
        require_seed("sampling_seed", self.sampling_seed)
        require(
            self.beams == 1 or not self.temperature,
            "beams",
            f"must be 1 when sampling (temperature={self.temperature}), got {self.beams}",
        )
        require(
            self.temperature or (not self.top_k and self.top_p == 1),
            "temperature",
            f"must be positive to sample with top_k={self.top_k} and top_p={self.top_p}, got 0",
        )

    @property
    def max_new_tokens(self) -> int:
        return self.max_tokens or DEFAULT_MAX_NEW_TOKENS
