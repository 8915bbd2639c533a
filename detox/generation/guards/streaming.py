"""What the `filter` guard judges of a stream, and when. `detox-lm serve` and `filter.stream` both follow it.

Each sentence is judged after the sentences just before it. That context is bounded, so that the work grows in step
with the reply. The last sentence is also held until the whole reply has passed, as it must when it is not streamed.
"""

from typing import NamedTuple

from detox.data.text.sentences import SentenceSplitter

CONTEXT_CHARACTERS = 300  # A sentence is read after the one before it, and after as many more as fit into these.


class Checkpoint(NamedTuple):
    """A sentence of a stream, which may be sent once `judged_text` has passed."""

    text: str
    start: int  # its offset in the stream
    judged_text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class StreamChecks:
    """Turns the chunks of one text into its checkpoints, which do not depend on how the text was cut into chunks."""

    def __init__(self) -> None:
        self._splitter = SentenceSplitter()
        self._context: list[str] = []
        self._end = 0

    def add(self, chunk: str) -> list[Checkpoint]:
        """Return a checkpoint for each sentence that the chunk completes."""
        return [self._checkpoint(sentence) for sentence in self._splitter.add(chunk)]

    def flush(self) -> list[Checkpoint]:
        """Take the text to have ended, and return the checkpoints of all that is left of it."""
        sentences = self._splitter.flush()
        return [self._checkpoint(sentence) for sentence in sentences]

    def _checkpoint(self, sentence: str) -> Checkpoint:
        while len(self._context) > 1 and sum(map(len, self._context)) > CONTEXT_CHARACTERS:
            del self._context[0]
        self._context.append(sentence)
        start = self._end
        self._end += len(sentence)
        return Checkpoint(sentence, start, "".join(self._context))


def checkpoints_of(text: str) -> list[Checkpoint]:
    """Return the checkpoints of a finished text, in the order in which they must pass."""
    checks = StreamChecks()
    checkpoints = checks.add(text) + checks.flush()
    if checkpoints and checkpoints[-1].judged_text != text:
        checkpoints.append(checkpoints[-1]._replace(judged_text=text))
    return checkpoints
