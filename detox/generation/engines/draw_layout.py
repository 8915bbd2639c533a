"""What every way of drawing a token agrees on."""

NOT_FINITE = -1  # stands for the token of a row whose logits give no distribution
# A cumulative sum is slow, so one is taken over blocks of this many tokens, and another inside a single block.
BLOCK_TOKENS = 256
