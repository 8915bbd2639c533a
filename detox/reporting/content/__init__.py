"""The tables and sentences that a result comes to. The terminal, the report and the card only lay them out."""
