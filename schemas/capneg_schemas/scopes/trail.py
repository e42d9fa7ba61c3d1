"""Remember the moves that an automaton has made, so that each later one is a single look-up.

Only what texts have led to is remembered, and only so much of it. So whatever the patterns, a text
takes time linear in its length. Threads may share one: a race can only learn a move twice.
"""

from collections.abc import Callable, Hashable
from typing import Any, Final, Generic, TypeVar

from capneg_schemas.scopes.automaton import CACHED_CHARACTERS

_Place = dict[str, Any]
"""A set of states: under each character the place that it leads to, and under "" the set itself."""

_ROOM: Final = 8192
"""In moves."""
_BYTES_IN_A_MOVE: Final = 48
_BYTES_IN_A_CHARACTER: Final = 640
_MOVES_IN_A_PLACE: Final = 8
_STATES_IN_A_MOVE: Final = 256

_S = TypeVar("_S", bound=Hashable)


class Trails(Generic[_S]):
    """`step` gives the states that a character leads to, and `size` is how many there are.

    `spend` is told the bytes that it grows by, with those that `step` keeps for each character.
    """

    def __init__(
        self, start: _S, step: Callable[[_S, str], _S], size: int, spend: Callable[[int], None]
    ) -> None:
        self._start = start
        self._step = step
        self._cost_of_place = _MOVES_IN_A_PLACE + size // _STATES_IN_A_MOVE
        self._cost_of_character = _BYTES_IN_A_CHARACTER + size // 2
        self._spend = spend
        self._least_room = _ROOM
        self._characters: set[str] = set()
        self._forget()

    def end_of(self, text: str) -> _S:
        """The states that the text leads to."""
        place = self._first
        try:
            for char in text:
                place = place[char]
        except KeyError:
            return self._learn(text)
        states: _S = place[""]
        return states

    def _learn(self, text: str) -> _S:
        self._pay_for_characters(text)
        place, rest = self._first, iter(text)
        for char in rest:
            place = place.get(char) or self._add_move(place, char)
            if self._room < 0:
                self._forget()
                break
        states: _S = place[""]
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
        # Only growth beyond its peak counts, so one that keeps forgetting pushes no others out.
        if (growth := self._least_room - self._room) > 0:
            self._least_room = self._room
            self._spend(growth * _BYTES_IN_A_MOVE)
        return reached

    def _pay_for_characters(self, text: str) -> None:
        if (room := CACHED_CHARACTERS - len(self._characters)) > 0:
            new = list(set(text) - self._characters)[:room]
            self._characters.update(new)
            self._spend(len(new) * self._cost_of_character)

    def _forget(self) -> None:
        self._first: _Place = {"": self._start}
        self._places = {self._start: self._first}
        self._room = _ROOM
