"""How much of the cache attention has used."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionUsage:
    """Totals over layers and steps, of one sequence or of several. Tokens are counted per KV head."""

    attended: float = 0.0  # by decode steps
    available: float = 0.0
    most: float = 0.0  # attended by one layer in one step
    latest: float = 0.0
    skipped_pairs: float = 0.0  # of a query and a key that it may see, in prefill
    pairs: float = 0.0

    def __add__(self, other: "AttentionUsage") -> "AttentionUsage":
        return AttentionUsage(
            self.attended + other.attended,
            self.available + other.available,
            max(self.most, other.most),
            max(self.latest, other.latest),
            self.skipped_pairs + other.skipped_pairs,
            self.pairs + other.pairs,
        )

    @property
    def attended_share(self) -> float:
        return self.attended / self.available if self.available else 1.0

    @property
    def prefill_density(self) -> float:
        return 1 - self.skipped_pairs / self.pairs if self.pairs else 1.0
