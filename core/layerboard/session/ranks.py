"""The processes that train one model together."""

from collections.abc import Callable, Sequence

# No rank lags so many posts behind rank 0.
KEPT_POSTS = 1_000


class Ranks:
    """A job of one process. Each backend has a subclass for jobs of several."""

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, the only one that writes and diagnoses."""
        return True

    @property
    def is_alone(self) -> bool:
        return True

    def can_sample_alone(self) -> bool:
        """Whether rank 0 can sample a step without the others taking part."""
        return self.is_alone

    def all_agree(self, vote: bool) -> bool:
        """Whether every rank votes yes. All of them must ask, at the same point."""
        return vote

    def all_propose(self, proposal: str, members: Sequence[int]) -> bool | None:
        """Whether these ranks all propose the same. None if one does not answer."""
        return True

    def can_post(self) -> bool:
        """Whether the job has a store for `post` and `read`. All ranks give the same answer."""
        return False

    def post(self, number: int, text: str) -> None:
        """On rank 0: leave a text for the others, without waiting for them."""
        raise NotImplementedError

    def read(self, number: int) -> str | None:
        """On the others: wait for that text. None if rank 0 does not watch this model."""
        raise NotImplementedError

    def share_logdir(self, logdir: str) -> str:
        """Rank 0's folder, where that can be known, and otherwise the given one."""
        return logdir

    def run_on_first(self, action: Callable[[], None]) -> None:
        """Run `action` on rank 0. If it raises, so do the others, which must all call this."""
        try:
            if self.is_first:
                action()
        except BaseException as error:
            self.share_failure(f"{type(error).__name__}: {error}")
            raise
        if failure := self.share_failure(None):
            raise RuntimeError(f"on_finding stopped the run on rank 0 ({failure})")

    def share_failure(self, failure: str | None) -> str | None:
        """Rank 0 gives its error, or None. Every rank gets a description of it, or None."""
        return None if self.all_agree(failure is None) else "see its traceback"
