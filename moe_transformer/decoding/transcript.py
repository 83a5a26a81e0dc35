"""The text of ids that come one at a time, up to a stop string."""

from collections.abc import Callable, Sequence

Spell = Callable[[Sequence[int]], str]
# A token's text depends only on its neighbours, so no more than the latest few are spelled.
_MOST_IDS, _CONTEXT_IDS = 24, 12
_PARTIAL_BYTES = 3


class Transcript:
    """Adding a token takes the same time however long the text is."""

    def __init__(self, spell: Spell, stops: Sequence[str]) -> None:
        self._spell, self._stops = spell, stops
        self.has_stop = False
        self._ids: list[int] = []
        self._read = 0
        """How many characters of those ids' text have been dealt with."""
        self._held = ""
        """Text that may become a stop string."""
        self._partial = ""
        """The U+FFFD after it, which may become a character."""

    def add(self, token: int) -> str:
        """Returns the new text that no later token can change, or take into a stop string."""
        self._ids.append(token)
        text = self._spell(self._ids)
        whole = len(text.rstrip("\N{REPLACEMENT CHARACTER}"))
        whole = max(whole, len(text) - _PARTIAL_BYTES, self._read)
        self._held += text[self._read : whole]
        self._read, self._partial = whole, text[whole:]
        if len(self._ids) > _MOST_IDS:
            del self._ids[:-_CONTEXT_IDS]
            self._read = max(len(self._spell(self._ids)) - len(self._partial), 0)
        self.has_stop = any(stop in self._held + self._partial for stop in self._stops)
        if self.has_stop:
            return ""
        starts = (n for s in self._stops for n in range(len(s)) if self._held.endswith(s[:n]))
        certain = len(self._held) - max(starts, default=0)
        released, self._held = self._held[:certain], self._held[certain:]
        return released

    def rest(self) -> str:
        """Returns what was held back, once no more tokens will come."""
        return before_stop(self._held + self._partial, self._stops)


def before_stop(text: str, stops: Sequence[str]) -> str:
    """Cuts before the stop string that ends first, so that no later token can change the result."""
    found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
    return text[: min(found)[1]] if found else text
