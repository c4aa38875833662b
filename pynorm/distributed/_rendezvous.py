"""Where the threads of one process meet, by key and in any order."""

import dataclasses
import itertools
import threading
from collections.abc import Hashable
from typing import Any

from pynorm.distributed._errors import CommunicatorError


@dataclasses.dataclass(eq=False)
class Meeting:
    offers: dict[int, Any] = dataclasses.field(default_factory=dict)  # by rank
    number: int | None = None  # its place among the meetings that every rank has reached


class Rendezvous:
    def __init__(self, size: int, timeout: float) -> None:
        self._size, self._timeout = size, timeout
        self._changed = threading.Condition()
        self._waiting: dict[Hashable, list[Meeting]] = {}
        self._numbers = itertools.count()
        self._gone: set[int] = set()

    def meet(self, rank: int, key: Hashable, offer: Any, purpose: object) -> tuple[list[Any], int]:
        """Waits until every rank has brought `key`. Returns their offers and the meeting's number.

        Calls of one rank that wait with the same key are matched in their order of arrival.
        """
        with self._changed:
            meeting = self._join(rank, key, offer)
            try:
                self._changed.wait_for(
                    lambda: meeting.number is not None or self._gone, self._timeout
                )
                if meeting.number is None:
                    raise self._failure(rank, meeting, purpose)
            finally:
                if meeting.number is None:
                    del meeting.offers[rank]
                    if not meeting.offers:
                        self._forget(key, meeting)
        return [meeting.offers[each] for each in range(self._size)], meeting.number

    def leave(self, rank: int) -> None:
        """No further meeting can be complete, so nobody need wait for one."""
        with self._changed:
            self._gone.add(rank)
            self._changed.notify_all()

    def _join(self, rank: int, key: Hashable, offer: Any) -> Meeting:
        meetings = self._waiting.setdefault(key, [])
        meeting = next((each for each in meetings if rank not in each.offers), None)
        if meeting is None:
            meetings.append(meeting := Meeting())
        meeting.offers[rank] = offer
        if len(meeting.offers) == self._size:
            meeting.number = next(self._numbers)
            self._forget(key, meeting)
            self._changed.notify_all()
        return meeting

    def _forget(self, key: Hashable, meeting: Meeting) -> None:
        self._waiting[key].remove(meeting)
        if not self._waiting[key]:
            del self._waiting[key]

    def _failure(self, rank: int, meeting: Meeting, purpose: object) -> CommunicatorError:
        if self._gone:
            return CommunicatorError(
                f"rank {min(self._gone)} has closed its communicator, "
                f"so rank {rank} cannot finish {purpose}"
            )
        absent = [each for each in range(self._size) if each not in meeting.offers]
        return CommunicatorError(
            f"rank {rank} timed out after {self._timeout:g} s in {purpose}, "
            f"which ranks {absent} have not reached"
        )
