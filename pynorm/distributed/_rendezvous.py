"""Where the threads of one process meet, by key and in any order."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any

from pynorm.distributed._errors import CommunicatorError


class _Meeting:
    def __init__(self) -> None:
        self.offers: dict[int, Any] = {}  # by rank


class Rendezvous:
    def __init__(self, size: int, timeout: float) -> None:
        self._size, self._timeout = size, timeout
        self._changed = threading.Condition()
        self._incomplete: dict[Hashable, list[_Meeting]] = {}
        # For each rank, the complete meetings that it has yet to get through.
        self._agendas: list[list[_Meeting]] = [[] for _ in range(size)]
        self._gone: set[int] = set()

    @contextlib.contextmanager
    def meet(self, rank: int, key: Hashable, offer: Any, purpose: object) -> Iterator[list[Any]]:
        """Waits until every rank has brought `key`, and gives their offers.

        Each rank runs the blocks of its meetings one at a time, in the order in which the meetings
        became complete. That order is the same for all, as NCCL needs it to be. Calls of one
        rank that wait with the same key are matched in their order of arrival.
        """
        agenda = self._agendas[rank]
        with self._changed:
            meeting = self._join(rank, key, offer)
            try:
                self._changed.wait_for(lambda: meeting in agenda or self._gone, self._timeout)
                if meeting in agenda:
                    self._changed.wait_for(lambda: agenda[0] is meeting or rank in self._gone)
                if meeting not in agenda or rank in self._gone:
                    raise self._failure(rank, meeting, purpose)
            except BaseException:
                self._withdraw(rank, key, meeting)
                raise
        try:
            yield [meeting.offers[each] for each in range(self._size)]
        finally:
            with self._changed:
                agenda.remove(meeting)
                self._changed.notify_all()

    def leave(self, rank: int) -> None:
        """Marks a rank as gone. No further meeting can complete, so the waiting ranks are woken."""
        with self._changed:
            self._gone.add(rank)
            self._changed.notify_all()

    def _join(self, rank: int, key: Hashable, offer: Any) -> _Meeting:
        meetings = self._incomplete.setdefault(key, [])
        meeting = next((each for each in meetings if rank not in each.offers), None)
        if meeting is None:
            meetings.append(meeting := _Meeting())
        meeting.offers[rank] = offer
        if len(meeting.offers) == self._size:
            self._forget(key, meeting)
            for agenda in self._agendas:
                agenda.append(meeting)
            self._changed.notify_all()
        return meeting

    def _withdraw(self, rank: int, key: Hashable, meeting: _Meeting) -> None:
        if meeting in self._agendas[rank]:  # the others go ahead, so this rank is out of step
            self._agendas[rank].remove(meeting)
            self.leave(rank)
            return
        del meeting.offers[rank]
        if not meeting.offers:
            self._forget(key, meeting)

    def _forget(self, key: Hashable, meeting: _Meeting) -> None:
        self._incomplete[key].remove(meeting)
        if not self._incomplete[key]:
            del self._incomplete[key]

    def _failure(self, rank: int, meeting: _Meeting, purpose: object) -> CommunicatorError:
        if self._gone:
            return CommunicatorError(
                f"rank {min(self._gone)} has closed its communicator or has failed, "
                f"so rank {rank} cannot finish {purpose}"
            )
        absent = [each for each in range(self._size) if each not in meeting.offers]
        return CommunicatorError(
            f"rank {rank} timed out after {self._timeout:g} s in {purpose}, "
            f"which ranks {absent} have not reached"
        )
