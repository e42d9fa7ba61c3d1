"""Remember the moves that an automaton has made, so that each later one is a single look-up.

Only what texts have led to is remembered, and only so much of it. So whatever the patterns, a text
takes time linear in its length. Threads may share one: a race can only learn a move twice.
"""

from collections.abc import Callable
from typing import Any, Final

_Place = dict[str, Any]
"""A set of states: under each character the place that it leads to, and under "" the set itself."""

_ROOM: Final = 8192
"""In moves, of about 32 bytes each."""
_MOVES_IN_A_PLACE: Final = 8
_STATES_IN_A_MOVE: Final = 256


class Trails:
    """`step` gives the states that a character leads to, and `size` is how many there are."""

    def __init__(self, start: int, step: Callable[[int, str], int], size: int) -> None:
        self._start = start
        self._step = step
        self._cost_of_place = _MOVES_IN_A_PLACE + size // _STATES_IN_A_MOVE
        self._forget()

    def end_of(self, text: str) -> int:
        """The states that the text leads to."""
        place = self._first
        try:
            for char in text:
                place = place[char]
        except KeyError:
            return self._learn(text)
        states: int = place[""]
        return states

    def _learn(self, text: str) -> int:
        place, rest = self._first, iter(text)
        for char in rest:
            place = place.get(char) or self._add_move(place, char)
            if self._room < 0:
                self._forget()
                break
        states: int = place[""]
        for char in rest:
            states = self._step(states, char)
        return states

    def _add_move(self, place: _Place, char: str) -> _Place:
        states = self._step(place[""], char)
        if (reached := self._places.get(states)) is None:
            reached = self._places[states] = {"": states}
            self._room -= self._cost_of_place
        place[char] = reached
        self._room -= 1
        return reached

    def _forget(self) -> None:
        self._first: _Place = {"": self._start}
        self._places = {self._start: self._first}
        self._room = _ROOM
