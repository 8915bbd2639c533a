"""Reading, splitting and filtering the user's data.

Each part imports only from those before it:

- `text/` works on plain strings.
- `conversations`, `answers` and `user_requests` define what a row holds, and `privacy/` masks it.
- `rows` defines a row, `formats/` finds the text or conversation in it, and `io/` reads and writes files of rows.
- `sources` opens a source by its name, and `sets/` has a reader for each kind of data set that a job takes.
"""
