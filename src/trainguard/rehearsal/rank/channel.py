"""A process's connection to the supervisor."""

from __future__ import annotations

import itertools
import threading
from multiprocessing.connection import Connection
from typing import Any

from trainguard.rehearsal.rank.state import Unsupported, rank


class Channel:
    """Any thread may use it, and one thread's wait does not hold up the others."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._numbers = itertools.count(1)
        self._sending = threading.Lock()
        self._changed = threading.Condition()
        self._answers: dict[int, Any] = {}
        self._has_reader = False

    def tell(self, message: object) -> None:
        with self._sending:
            self.connection.send((0, False, False, message))

    def ask(self, message: object) -> Any:
        number = next(self._numbers)
        is_main = threading.current_thread() is threading.main_thread()
        has_threads = sum(not each.daemon for each in threading.enumerate()) > 1
        with self._sending:
            self.connection.send((number, is_main, has_threads, message))
        while True:
            with self._changed:
                self._changed.wait_for(lambda: number in self._answers or not self._has_reader)
                if number in self._answers:
                    return self._answers.pop(number)
                self._has_reader = True
            try:
                answered, answer = self.connection.recv()
                self._answers[answered] = answer
            finally:
                with self._changed:
                    self._has_reader = False
                    self._changed.notify_all()


def tell(message: object) -> None:
    if rank.channel:
        rank.channel.tell(message)


def ask(message: object) -> Any:
    if not rank.channel:
        raise Unsupported("The program communicates from a process that a library has started.")
    return rank.channel.ask(message)
