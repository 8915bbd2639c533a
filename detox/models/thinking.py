"""How the families of thinking models part their thoughts from their answer."""

from typing import NamedTuple


class ThoughtMarks(NamedTuple):
    opening: str
    closing: str

    def are_open(self, prompt: str) -> bool:
        """Whether the reply to this rendered prompt begins inside a thought."""
        return prompt.rstrip().endswith(self.opening)

    def answer(self, reply: str, is_open: bool) -> str | None:
        """What follows the thoughts, which is nothing if they never end. None for a reply that has no thoughts."""
        if not (is_open or reply.lstrip().startswith(self.opening)):
            return None
        return reply.partition(self.closing)[2].lstrip()


THOUGHT_MARKS = (
    ThoughtMarks("<|start|>assistant", "<|channel|>final<|message|>"),  # gpt-oss, whose other channels are no answer
    ThoughtMarks("<|channel>thought", "<channel|>"),  # Gemma 4
    ThoughtMarks("<think>", "</think>"),
    ThoughtMarks("[THINK]", "[/THINK]"),  # Mistral
)
