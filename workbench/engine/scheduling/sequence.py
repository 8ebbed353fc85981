"""A request's tokens and pages, as the scheduler sees them."""

import hashlib
import sys
from array import array
from collections.abc import Collection, Iterable

from workbench.engine.request import Request
from workbench.taps import Capture, Tap


class Sequence:
    """A token that has been sampled, but not yet read from the device, stands in `token_ids` as `~row`:
    a negative number that gives its row among the ids that the last step sampled.
    """

    def __init__(self, request: Request, recurrent_layers: Collection[int] = ()) -> None:
        self.request = request
        until = request.read_until and request.prompt.stretch_across(request.read_until)[1]
        self.token_ids = [*request.prompt.token_ids, *request.forced][:until]
        self.prompt_length = len(request.prompt)
        self.num_given = len(self.token_ids)
        self.num_computed = 0  # tokens whose keys and values are in `pages`
        self.num_cached: int | None = None  # how many the prefix cache supplied at first admission
        self.pages: list[int] = []
        self.slot = -1  # while it runs: its row in the tables that last from step to step
        self.num_published = 0  # pages offered to the prefix cache
        self.arrival = 0  # its place among all that the scheduler has been given
        self.suspect = False  # was part of a failed step, and runs alone until it has sampled a token
        self.failed_batches = 0  # that it was part of, and for which no sequence was to blame
        self.batch_limit = sys.maxsize  # the most sequences in a step with it
        self._hashes: list[bytes] = []

        # In a model with recurrent layers, these hold while it runs. Rows are those of the `StatePool`.
        self.state_row = -1
        self.resumed_from: int | None = None  # the row of the snapshot that it was admitted with
        self.snapshot_pages: set[int] = set()  # after how many pages a snapshot would be of use
        self.snapshots: dict[int, int] = {}  # that its latest chunk takes: rows, by the number of tokens read

        # From an edit on, pages belong to this request alone, so no edit can leak through the cache.
        self.shareable = self._first_token(tap for tap in request.taps if not isinstance(tap, Capture))
        # Tokens that are tapped or that predict a scored token have to be computed.
        scored = sys.maxsize if request.score_from is None else request.score_from - 1
        self.skippable = min(self._first_token(request.taps), scored)
        # A recurrent state holds no keys, so a tap on its rows has to watch every token up to its last.
        patterns = (t for t in request.taps if t.site == "pattern" and any(map(t.covers, recurrent_layers)))
        self.watched_until = max((tap.end for tap in patterns), default=0)
        if self.watched_until:
            self.skippable = 0

    def __len__(self) -> int:
        return len(self.token_ids)

    def page_hash(self, page: int, page_size: int) -> bytes:
        """Covers the pages before it, its tokens, and the pixels that it stands for."""
        prompt = self.request.prompt
        while len(self._hashes) <= page:
            start = len(self._hashes) * page_size
            stop = start + page_size
            sha = hashlib.sha256(self._hashes[-1] if self._hashes else b"%32d" % prompt.ntk_level)
            sha.update(array("q", self.token_ids[start:stop]))
            # A token's keys also depend on the later tokens of its stretch.
            if (reach := prompt.stretch_across(stop)[1]) > stop:
                sha.update(array("q", self.token_ids[stop:reach]))
            if prompt.stretches:
                sha.update(repr([pair for pair in prompt.stretches if pair[0] < stop]).encode())
            for span in prompt.spans:
                if span.start < reach and start < span.stop:
                    sha.update(span.visual.digest + b"%16d" % span.start)
            self._hashes.append(sha.digest())
        return self._hashes[page]

    def _first_token(self, taps: Iterable[Tap]) -> int:
        def first(tap: Tap) -> int:
            if tap.in_vision:
                return self.request.prompt.spans[tap.media].start
            return 0 if tap.tokens is None else int(tap.tokens.min(initial=sys.maxsize))

        return self.request.prompt.stretch_across(min(map(first, taps), default=sys.maxsize))[0]
